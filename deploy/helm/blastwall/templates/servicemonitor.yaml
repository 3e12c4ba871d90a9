{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "blastwall.name" . }}
  labels:
    {{- include "blastwall.labels" . | nindent 4 }}
    {{- range $name, $value := .Values.serviceMonitor.labels }}
    {{ $name }}: {{ quote $value }}
    {{- end }}
spec:
  # The alert rules expect the job `blastwall`.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "blastwall.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: metrics
{{- end }}
