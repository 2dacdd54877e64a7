apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "chiasm.operatorName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "chiasm.labels" . | nindent 4 }}
