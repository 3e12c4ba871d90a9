# docs/kubernetes.md explains these.

image:
  # Where you have pushed what deploy/container/Dockerfile builds.
  repository: registry.example.com/blastwall
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A Secret with `master.key`, `admin.key` and `database_url`. Unless the nodes' role opens the bucket,
# it also has `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`.
secretName: blastwall

storage:
  url: s3://blastwall
  endpoint: ""
  region: ""
  cacheMiB: 20480

leaseSeconds: 60

# How browsers reach the Service's port 7421, such as https://*.preview.example.org.
previewUrl: ""

# More of the daemon's configuration, as TOML. It is kept in a ConfigMap.
config: ""
env: []

# On the host. It keeps the node's identity, its running sandboxes' disks and its cache.
stateDir: /var/lib/blastwall

drain:
  # Without it, a pod's sandboxes stay on their node, and run on for the pod that replaces it.
  enabled: true
  timeoutSeconds: 600

nodeSelector:
  blastwall/kvm: "true"
tolerations: []
priorityClassName: ""

# For the daemon alone. Guests have cgroups of their own, outside the pod's.
resources:
  requests:
    cpu: 500m
    memory: 512Mi

service:
  type: ClusterIP
  annotations: {}

serviceMonitor:
  # Needs the Prometheus operator.
  enabled: false
  labels: {}
