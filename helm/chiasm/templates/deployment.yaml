apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "chiasm.operatorName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "chiasm.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy:
    type: Recreate  # two versions at once would undo each other's work
  selector:
    matchLabels:
      {{- include "chiasm.operatorSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "chiasm.operatorSelector" . | nindent 8 }}
        {{- include "chiasm.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "chiasm.operatorName" . }}
      enableServiceLinks: false
      securityContext:
        {{- include "chiasm.podSecurity" . | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.operator.placement }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      containers:
        - name: operator
          image: {{ .Values.operator.image | default (include "chiasm.image" .) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, chiasm_operator]
          args:
            - --namespace={{ .Release.Namespace }}
            - --health-host=$(POD_IP)
            - --health-port=8080
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: health, containerPort: 8080, protocol: TCP}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            {{- include "chiasm.containerSecurity" . | nindent 12 }}
