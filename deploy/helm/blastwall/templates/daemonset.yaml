apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "blastwall.name" . }}
  labels: {{- include "blastwall.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "blastwall.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels: {{- include "blastwall.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "blastwall.config" . | sha256sum }}
    spec:
      # With the host's processes and cgroups, guests outlive a container, and the next one adopts them.
      hostPID: true
      automountServiceAccountToken: false
      # A Service of this name would set BLASTWALL_* variables.
      enableServiceLinks: false
      # The daemon takes up to a minute to stop, after its drain.
      terminationGracePeriodSeconds: {{ add (ternary (int .Values.drain.timeoutSeconds) 0 .Values.drain.enabled) 90 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      initContainers:
        - name: keys
          {{- include "blastwall.image" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              if [ -e /var/lib/blastwall/master.key ] &&
                [ "$(cat /var/lib/blastwall/master.key)" != "$(cat /keys/master.key)" ]; then
                echo "this host's state directory has another master.key than the Secret" >&2
                exit 1
              fi
              install -m 600 /keys/master.key /keys/admin.key /var/lib/blastwall
          volumeMounts:
            - {name: state, mountPath: /var/lib/blastwall}
            - {name: keys, mountPath: /keys, readOnly: true}
      containers:
        - name: blastwall
          {{- include "blastwall.image" . | nindent 10 }}
          args: [serve]
          securityContext:
            privileged: true
          env:
            - name: BLASTWALL_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: BLASTWALL_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: BLASTWALL_DATABASE_URL
              valueFrom: {secretKeyRef: {name: {{ quote .Values.secretName }}, key: database_url}}
            {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
            - name: {{ . }}
              valueFrom: {secretKeyRef: {name: {{ quote $.Values.secretName }}, key: {{ . }}, optional: true}}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: api, containerPort: 7420}
            - {name: previews, containerPort: 7421}
            - {name: metrics, containerPort: 7422}
            - {name: link, containerPort: 7430}
          # The first start builds the guest images.
          startupProbe:
            httpGet: {path: /healthz, port: api}
            periodSeconds: 2
            failureThreshold: 1800
          # It passes without the database, so an outage restarts nothing.
          livenessProbe:
            httpGet: {path: /healthz, port: api}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: api}
            periodSeconds: 2
            timeoutSeconds: 5
          {{- if .Values.drain.enabled }}
          lifecycle:
            preStop:
              exec:
                command: [blastwall, drain, --pause, --timeout, {{ printf "%ds" (int .Values.drain.timeoutSeconds) }}]
          {{- end }}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/blastwall, readOnly: true}
            - {name: state, mountPath: /var/lib/blastwall}
            - {name: locks, mountPath: /run/blastwall}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
      volumes:
        - name: config
          configMap: {name: {{ include "blastwall.name" . }}}
        - name: keys
          secret: {secretName: {{ quote .Values.secretName }}, defaultMode: 0400}
        - name: state
          hostPath: {path: {{ quote .Values.stateDir }}, type: DirectoryOrCreate}
        - name: locks
          hostPath: {path: /run/blastwall, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
