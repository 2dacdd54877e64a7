apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "chiasm.operatorName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "chiasm.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "chiasm.operatorName" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "chiasm.operatorName" . }}
    namespace: {{ .Release.Namespace | quote }}
