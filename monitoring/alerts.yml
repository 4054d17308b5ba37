# Prometheus alert rules for Reins. The comment above each says what to do when it fires.
# They expect a scrape job named "reins", with one target for each installation.
# The thresholds are starting points. After you change one, run `promtool check rules monitoring/alerts.yml` and
# `promtool test rules monitoring/alerts_test.yml`.
groups:
  - name: reins
    rules:
      # Call /health with an operator's key, which names the cause. If the database cannot be read, only the log does.
      # Check that Prometheus' key still works.
      - alert: ReinsDown
        expr: up{job="reins"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Reins does not answer, cannot read its database, or refuses Prometheus' key.

      # reins_pauses is always served, so it stands for "Reins answers".
      # Read the engines' log.
      - alert: ReinsNoEngine
        expr: reins_pauses unless on (job, instance) reins_engines
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No engine is alive.

      # A model leaves the metrics a minute after its last engine, so this looks for the models of the last hour.
      # Look at the model's state. The alert ends an hour after its last engine has gone, even if you removed it.
      - alert: ReinsModelUnavailable
        expr: |
          max by (job, instance, model) (max_over_time(reins_model_state[1h]))
            unless on (job, instance, model) reins_model_state{state=~"ready|unloaded|paused"} == 1
            and on (job, instance) reins_pauses
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No engine can serve {{ $labels.model }}."

      # Its requests go on. The log has the cause.
      - alert: ReinsEngineLost
        expr: increase(reins_engines_lost_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An engine of {{ $labels.model }} has crashed, hung or gone silent."

      # List the records with status=failed, and read their errors.
      - alert: ReinsRequestsFailing
        expr: |
          sum by (job, instance, model) (rate(reins_requests_total{status="failed"}[5m]))
            / sum by (job, instance, model) (rate(reins_requests_total{status=~"completed|aborted|failed"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."

      # Add an engine, or stop the heaviest user.
      - alert: ReinsQueueSlow
        expr: reins_oldest_queued_seconds > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} wait more than two minutes for an engine."

      # Raise --kv-cache-tokens, or add an engine.
      - alert: ReinsKVCacheFull
        expr: reins_kv_tokens_used / (reins_kv_tokens_total > 0) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.engine }} is full."

      # Resume it, if it was forgotten.
      - alert: ReinsStillPaused
        expr: reins_pauses > 0
        for: 4h
        labels: {severity: info}
        annotations:
          summary: Something has been paused for four hours.

      # Tell the team's admins, or raise the budget.
      - alert: ReinsBudgetNearlySpent
        expr: reins_team_spent / (reins_team_budget > 0) >= 0.9
        labels: {severity: warning}
        annotations:
          summary: "The team {{ $labels.team }} has spent {{ $value | humanizePercentage }} of this month's budget."

      # Add an engine, or lift what holds the batch up.
      - alert: ReinsBatchNearExpiry
        expr: reins_batches_near_expiry > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A batch is unfinished, and expires within an hour.

      # Check the receivers.
      - alert: ReinsWebhooksBehind
        expr: reins_webhook_deliveries{status="pending"} > 100
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: More than 100 webhook events are waiting to be delivered.

      # Old events are deleted, so this gauge also falls, and only a rise from its recent low is news.
      # Repair the receiver, and send the event again.
      - alert: ReinsWebhookFailed
        expr: |
          reins_webhook_deliveries{status="failed"} > min_over_time(reins_webhook_deliveries{status="failed"}[30m])
        labels: {severity: warning}
        annotations:
          summary: Reins has given up on delivering a webhook event.

      # The throttle is slowing it. Find the source in your proxy's log.
      - alert: ReinsPasswordGuessing
        expr: reins_failed_sign_ins >= 30
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} password sign-ins have failed in 15 minutes."
