# Prometheus alert rules. They expect the scrape job to be named `blastwall`.
groups:
  - name: blastwall
    rules:
      - alert: BlastwallDown
        expr: up{job="blastwall"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: Its sandboxes run on without a network. See `journalctl -u blastwall`.
      - alert: BlastwallRestarting
        expr: changes(blastwall_start_time_seconds[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting"
          description: The log's last lines before each start give the cause.
      - alert: BlastwallFenced
        expr: blastwall_fenced == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has frozen its sandboxes"
          description: It cannot reach its database. Its running sandboxes end if another node takes its lease.
      - alert: BlastwallInternalErrors
        expr: sum by (instance) (rate(blastwall_http_requests_total{status="500", route!~".*/ports/.*"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests to {{ $labels.instance }} fail with 500
          description: The log has each cause, under the request's id.
      - alert: BlastwallSandboxesFailing
        expr: sum by (instance) (increase(blastwall_endings_total{reason=~"vmm_crashed|start_failed|node_lost"}[15m])) > 2
        labels: {severity: critical}
        annotations:
          summary: The platform is ending sandboxes on {{ $labels.instance }}
          description: Run `blastwall doctor`, and inspect the ended sandboxes.
      - alert: BlastwallDiskLow
        expr: blastwall_host_disk_bytes{kind="available"} / ignoring (kind) blastwall_host_disk_bytes{kind="total"} < 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The state directory's disk on {{ $labels.instance }} is {{ $value | humanizePercentage }} free
          description: Delete snapshots, paused sandboxes or templates, or grow the disk.
      - alert: BlastwallMemoryLow
        expr: blastwall_host_memory_bytes{kind="available"} / ignoring (kind) blastwall_host_memory_bytes{kind="total"} < 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of its memory available"
          description: Lower the memory that `[capacity]` hands out, or add a host.
      - alert: BlastwallQueueStanding
        expr: min_over_time(blastwall_queued[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests have queued on {{ $labels.instance }} for ten minutes
          description: The host is full. `blastwall usage --since 1h` shows who uses it.
      - alert: BlastwallHostFull
        expr: sum by (instance) (rate(blastwall_denials_total{code=~"host_full|host_disk_full"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses work for lack of room"
          description: Raise `[capacity]`, tighten quotas, or add a host.
      - alert: BlastwallCreatesSlow
        expr: histogram_quantile(0.95, rate(blastwall_create_seconds_bucket[10m])) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One create in twenty on {{ $labels.instance }} takes over 2 s
          description: Check the queue and the share of creates from the pool, and raise the pool's `min`.
      - alert: BlastwallViolations
        expr: sum by (instance, kind) (increase(blastwall_violations_total[10m]) or (blastwall_violations_total unless blastwall_violations_total offset 10m)) > 0
        labels: {severity: warning}
        annotations:
          summary: A sandbox on {{ $labels.instance }} raised {{ $labels.kind }}
          description: "`blastwall audit ls --type violation` names it."
      - alert: BlastwallKeysGuessed
        expr: sum by (instance) (rate(blastwall_denials_total{status="401"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Many requests to {{ $labels.instance }} have no valid key
          description: "`blastwall audit ls --tenant @host` shows where they come from."
      - alert: BlastwallAuditNotStored
        expr: rate(blastwall_audit_write_failures_total[2m]) > 0 or increase(blastwall_audit_dropped_total[15m]) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot store its audit log"
          description: Entries wait in memory, and are lost past the queue's limit. Free some disk space.
      - alert: BlastwallAuditChanged
        expr: increase(blastwall_audit_flaws_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: The audit log on {{ $labels.instance }} did not verify
          description: "`blastwall audit verify` names the entry. Treat the host as compromised."
      - alert: BlastwallWebhookBehind
        expr: blastwall_webhook_lag_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: Webhook {{ $labels.webhook }} is {{ $value | humanizeDuration }} behind
          description: "`GET /v1/webhooks` has the last error."
