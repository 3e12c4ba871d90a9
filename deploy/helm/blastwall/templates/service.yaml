apiVersion: v1
kind: Service
metadata:
  name: {{ include "blastwall.name" . }}
  labels: {{- include "blastwall.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "blastwall.selector" . | nindent 4 }}
  ports:
    - {name: api, port: 7420, targetPort: api}
    - {name: previews, port: 7421, targetPort: previews}
---
# Metrics take no key, so they stay off a Service that may face outward.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "blastwall.name" . }}-metrics
  labels:
    {{- include "blastwall.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "blastwall.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 7422, targetPort: metrics}
