# Run it with `promtool test rules monitoring/alerts_test.yml`.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: One missed scrape is no outage, and another job's outage is not ours
    interval: 1m
    input_series:
      - {series: 'up{job="reins"}', values: 1 0 1 0x5}
      - {series: 'up{job="other"}', values: 0x8}
    alert_rule_test:
      - {alertname: ReinsDown, eval_time: 2m, exp_alerts: []}
      - alertname: ReinsDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: reins}
            exp_annotations: {summary: "Reins does not answer, cannot read its database, or refuses Prometheus' key."}

  - name: The last engine goes away
    interval: 1m
    input_series:
      - {series: 'reins_pauses', values: 0x10}
      - {series: 'reins_engines{model="m", state="ready"}', values: 1x3 stale}
    alert_rule_test:
      - {alertname: ReinsNoEngine, eval_time: 4m, exp_alerts: []}
      - alertname: ReinsNoEngine
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No engine is alive."}

  - name: A model that has left the metrics is missed, and one that loads on demand is not
    interval: 1m
    input_series:
      - {series: 'reins_pauses', values: 0x30}
      - {series: 'reins_model_state{model="gone", state="ready"}', values: 1x3 0 stale}
      - {series: 'reins_model_state{model="idle", state="ready"}', values: 0x30}
      - {series: 'reins_model_state{model="idle", state="unloaded"}', values: 1x30}
    alert_rule_test:
      - {alertname: ReinsModelUnavailable, eval_time: 10m, exp_alerts: []}
      - alertname: ReinsModelUnavailable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, model: gone}
            exp_annotations: {summary: "No engine can serve gone."}

  - name: While Reins is down, no model is reported as well
    interval: 1m
    input_series:
      - {series: 'reins_pauses', values: 0x3 stale}
      - {series: 'reins_model_state{model="m", state="ready"}', values: 1x3 stale}
    alert_rule_test:
      - {alertname: ReinsModelUnavailable, eval_time: 20m, exp_alerts: []}

  - name: A lost engine is reported for a quarter of an hour
    interval: 1m
    input_series:
      - {series: 'reins_engines_lost_total{model="m"}', values: 0x5 1x30}
    alert_rule_test:
      - {alertname: ReinsEngineLost, eval_time: 5m, exp_alerts: []}
      - alertname: ReinsEngineLost
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations: {summary: "An engine of m has crashed, hung or gone silent."}
      - {alertname: ReinsEngineLost, eval_time: 25m, exp_alerts: []}

  - name: A tenth of the requests failing is too many, and a hundredth is not
    interval: 1m
    input_series:
      - {series: 'reins_requests_total{model="bad", status="failed"}', values: 0+10x20}
      - {series: 'reins_requests_total{model="bad", status="completed"}', values: 0+90x20}
      - {series: 'reins_requests_total{model="good", status="failed"}', values: 0+1x20}
      - {series: 'reins_requests_total{model="good", status="completed"}', values: 0+99x20}
    alert_rule_test:
      - {alertname: ReinsRequestsFailing, eval_time: 5m, exp_alerts: []}
      - alertname: ReinsRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations: {summary: "10% of the requests for bad fail."}

  - name: A queue that does not move is reported
    interval: 1m
    input_series:
      - {series: 'reins_oldest_queued_seconds{model="m"}', values: 0+60x10}
      - {series: 'reins_oldest_queued_seconds{model="busy"}', values: 30x10}
    alert_rule_test:
      - {alertname: ReinsQueueSlow, eval_time: 5m, exp_alerts: []}
      - alertname: ReinsQueueSlow
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations: {summary: "Requests for m wait more than two minutes for an engine."}

  - name: An upstream has no KV cache to fill
    interval: 1m
    input_series:
      - {series: 'reins_kv_tokens_used{engine="local"}', values: 99x20}
      - {series: 'reins_kv_tokens_total{engine="local"}', values: 100x20}
      - {series: 'reins_kv_tokens_used{engine="upstream"}', values: 5x20}
      - {series: 'reins_kv_tokens_total{engine="upstream"}', values: 0x20}
    alert_rule_test:
      - {alertname: ReinsKVCacheFull, eval_time: 10m, exp_alerts: []}
      - alertname: ReinsKVCacheFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, engine: local}
            exp_annotations: {summary: "The KV cache of local is full."}

  - name: A pause is forgotten
    interval: 1m
    input_series:
      - {series: 'reins_pauses', values: 1x250}
    alert_rule_test:
      - {alertname: ReinsStillPaused, eval_time: 3h, exp_alerts: []}
      - alertname: ReinsStillPaused
        eval_time: 4h5m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: "Something has been paused for four hours."}

  - name: A budget nears its end, and a budget of nothing is meant
    interval: 1m
    input_series:
      - {series: 'reins_team_spent{team="search"}', values: 50 95}
      - {series: 'reins_team_budget{team="search"}', values: 100 100}
      - {series: 'reins_team_spent{team="closed"}', values: 3 3}
      - {series: 'reins_team_budget{team="closed"}', values: 0 0}
    alert_rule_test:
      - {alertname: ReinsBudgetNearlySpent, eval_time: 0m, exp_alerts: []}
      - alertname: ReinsBudgetNearlySpent
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, team: search}
            exp_annotations: {summary: "The team search has spent 95% of this month's budget."}

  - name: A batch nears its expiry
    interval: 1m
    input_series:
      - {series: 'reins_batches_near_expiry', values: 0x5 1x10}
    alert_rule_test:
      - {alertname: ReinsBatchNearExpiry, eval_time: 8m, exp_alerts: []}
      - alertname: ReinsBatchNearExpiry
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A batch is unfinished, and expires within an hour."}

  - name: Webhook events pile up, and one fails after old failures were deleted
    interval: 1m
    input_series:
      - {series: 'reins_webhook_deliveries{status="pending"}', values: 0+20x40}
      - {series: 'reins_webhook_deliveries{status="failed"}', values: 5x4 2x4 3x40}
    alert_rule_test:
      - {alertname: ReinsWebhooksBehind, eval_time: 20m, exp_alerts: []}
      - alertname: ReinsWebhooksBehind
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, status: pending}
            exp_annotations: {summary: "More than 100 webhook events are waiting to be delivered."}
      - {alertname: ReinsWebhookFailed, eval_time: 8m, exp_alerts: []}
      - alertname: ReinsWebhookFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, status: failed}
            exp_annotations: {summary: "Reins has given up on delivering a webhook event."}
      - {alertname: ReinsWebhookFailed, eval_time: 45m, exp_alerts: []}

  - name: A few typing mistakes are not an attack
    interval: 1m
    input_series:
      - {series: 'reins_failed_sign_ins', values: 4 45}
    alert_rule_test:
      - {alertname: ReinsPasswordGuessing, eval_time: 0m, exp_alerts: []}
      - alertname: ReinsPasswordGuessing
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "45 password sign-ins have failed in 15 minutes."}
