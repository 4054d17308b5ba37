# Prometheus alert rules for Reins. docs/monitoring.md says what to do about each.
# They expect a scrape job named "reins", with one target for each installation.
groups:
  - name: reins
    rules:
      - alert: ReinsDown
        expr: up{job="reins"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Reins does not answer, cannot read its database, or refuses Prometheus' key.

      # reins_pauses is always served, so it stands for "Reins answers".
      - alert: ReinsNoEngine
        expr: reins_pauses unless on (job, instance) reins_engines
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No engine is alive.

      # A model leaves the metrics a minute after its last engine, so this looks for the models of the last hour.
      - alert: ReinsModelUnavailable
        expr: |
          max by (job, instance, model) (max_over_time(reins_model_state[1h]))
            unless on (job, instance, model) reins_model_state{state=~"ready|unloaded|paused"} == 1
            and on (job, instance) reins_pauses
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No engine can serve {{ $labels.model }}."

      - alert: ReinsEngineLost
        expr: increase(reins_engines_lost_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An engine of {{ $labels.model }} has crashed, hung or gone silent."

      - alert: ReinsRequestsFailing
        expr: |
          sum by (job, instance, model) (rate(reins_requests_total{status="failed"}[5m]))
            / sum by (job, instance, model) (rate(reins_requests_total{status=~"completed|aborted|failed"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."

      - alert: ReinsQueueSlow
        expr: reins_oldest_queued_seconds > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} wait more than two minutes for an engine."

      - alert: ReinsKVCacheFull
        expr: reins_kv_tokens_used / (reins_kv_tokens_total > 0) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.engine }} is full."

      - alert: ReinsStillPaused
        expr: reins_pauses > 0
        for: 4h
        labels: {severity: info}
        annotations:
          summary: Something has been paused for four hours.

      - alert: ReinsBudgetNearlySpent
        expr: reins_team_spent / (reins_team_budget > 0) >= 0.9
        labels: {severity: warning}
        annotations:
          summary: "The team {{ $labels.team }} has spent {{ $value | humanizePercentage }} of this month's budget."

      - alert: ReinsBatchNearExpiry
        expr: reins_batches_near_expiry > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A batch is unfinished, and expires within an hour.

      - alert: ReinsWebhooksBehind
        expr: reins_webhook_deliveries{status="pending"} > 100
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: More than 100 webhook events are waiting to be delivered.

      # Old events are deleted, so this gauge also falls, and only a rise from its recent low is news.
      - alert: ReinsWebhookFailed
        expr: |
          reins_webhook_deliveries{status="failed"} > min_over_time(reins_webhook_deliveries{status="failed"}[30m])
        labels: {severity: warning}
        annotations:
          summary: Reins has given up on delivering a webhook event.

      - alert: ReinsPasswordGuessing
        expr: reins_failed_sign_ins >= 30
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} password sign-ins have failed in 15 minutes."
