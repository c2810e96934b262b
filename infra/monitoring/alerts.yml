# Prometheus's rules. They take the scrape job to be called walbrook.
groups:
  - name: walbrook
    rules:
      - alert: WalbrookHasNoLeader
        expr: absent(walbrook_worker_leading == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker leads, so the slots hold WAL and the lake falls behind.
      - alert: WalbrookWorkerDown
        expr: up{job="walbrook"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The worker at {{ $labels.instance }} does not answer.
      - alert: WalbrookPipelineFailing
        expr: walbrook_pipeline_state{state="FAILED"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The pipeline {{ $labels.pipeline }} fails. `walbrook status` gives the remedy.
      - alert: WalbrookSlotHoldsWal
        expr: walbrook_pipeline_held_wal_bytes > 5e9
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: PostgreSQL keeps {{ $value | humanize }}B of WAL for {{ $labels.pipeline }}.
      - alert: WalbrookTableStopped
        expr: walbrook_table_state{state="ERRORED"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The table {{ $labels.table }} of {{ $labels.pipeline }} has stopped. `walbrook status` gives the remedy.
      - alert: WalbrookLakeBehind
        expr: walbrook_pipeline_lag_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The lake of {{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind. Is the apply job running?
      - alert: WalbrookRetentionNear
        expr: walbrook_table_retention_left_seconds < 6 * 3600 and walbrook_table_lag_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: In {{ $value | humanizeDuration }}, Kafka drops events that {{ $labels.table }} needs, which costs a copy.
      - alert: WalbrookTableCopiedOften
        expr: increase(walbrook_table_copies_total[6h]) > 3
        labels: {severity: info}
        annotations:
          summary: The table {{ $labels.table }} keeps being copied. `walbrook status` says why.
