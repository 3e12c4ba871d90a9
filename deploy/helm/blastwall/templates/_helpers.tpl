{{- define "blastwall.name" -}}
{{ .Release.Name | trunc 55 | trimSuffix "-" }}
{{- end }}

{{- define "blastwall.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "blastwall.labels" -}}
{{ include "blastwall.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "blastwall.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "blastwall.config" -}}
listen = "0.0.0.0:7420"
preview_listen = "0.0.0.0:7421"
metrics_listen = "0.0.0.0:7422"
{{- with .Values.previewUrl }}
preview_url = {{ quote . }}
{{- end }}
{{ .Values.config }}

[cluster]
lease_seconds = {{ int .Values.leaseSeconds }}

[storage]
url = {{ quote .Values.storage.url }}
cache_mib = {{ int .Values.storage.cacheMiB }}
{{- with .Values.storage.endpoint }}
endpoint = {{ quote . }}
{{- end }}
{{- with .Values.storage.region }}
region = {{ quote . }}
{{- end }}
{{- end }}
