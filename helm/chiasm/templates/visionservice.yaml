{{- range include "chiasm.models" . | fromJsonArray }}
---
apiVersion: chiasm.dev/v1
kind: VisionService
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "chiasm.labels" $ | nindent 4 }}
spec:
  {{- toYaml .spec | nindent 2 }}
{{- end }}
