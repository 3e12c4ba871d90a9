apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "blastwall.name" . }}
  labels: {{- include "blastwall.labels" . | nindent 4 }}
data:
  config.toml: | {{- include "blastwall.config" . | nindent 4 }}
