groups:
  - name: offbeat-operations
    rules:
      - alert: OffbeatWorkerDown
        # Discovery drops a dead worker's address, so fewer workers than lately counts too.
        expr: >-
          absent(up{job="offbeat"} == 1) or count(up{job="offbeat"} == 0)
          or sum(up{job="offbeat"}) < max_over_time(sum(up{job="offbeat"})[15m:30s])
        for: 2m
        labels: { severity: critical }
        annotations: { summary: A worker cannot be scraped or has gone. }
      - alert: OffbeatNotReady
        # A worker that comes and goes is never unready for long, so changes count too.
        expr: >-
          offbeat_ready == 0 or changes(offbeat_ready[15m]) >= 4
          or offbeat_mqtt_disconnected == 1 or changes(offbeat_mqtt_disconnected[15m]) >= 4
          or offbeat_partitions_leaderless > 0 or offbeat_registry_unavailable == 1
        for: 5m
        labels: { severity: critical }
        annotations: { summary: A worker is not ready or has lost MQTT or a partition or its schema registry. Its log says why. }
      - alert: OffbeatFeedStopped
        # No worker has applied a reading for a quarter of an hour. Widen the range for a feed that is slower than that.
        # It asks nothing of the time before, so it lasts through restarts, and for as long as the feed is away.
        expr: sum(increase(offbeat_readings_total[10m])) == 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "No readings are arriving, so alert rules have nothing to judge. Check the feed." }
      - alert: OffbeatLagging
        # Over a minute's worth of input, and not shrinking.
        expr: >-
          sum(offbeat_consumer_lag) > 100 + 60 * sum(rate(offbeat_readings_total[5m]))
          and sum(offbeat_consumer_lag) >= sum(offbeat_consumer_lag offset 5m)
        for: 10m
        labels: { severity: warning }
        annotations: { summary: Input is arriving faster than it is read. Add workers. }
      - alert: OffbeatSlow
        # Latency includes the wait for forecast.min_interval, so raise this if that is over a second or two.
        expr: histogram_quantile(0.99, sum by (le) (rate(offbeat_forecast_latency_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations: { summary: One forecast in a hundred takes over five seconds. }
      - alert: OffbeatRejecting
        expr: >-
          sum by (reason) (rate(offbeat_rejected_total[15m]))
          > 0.01 * scalar(sum(rate(offbeat_readings_total[15m])) + sum(rate(offbeat_rejected_total[15m])))
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "Over 1% of readings are rejected as {{ $labels.reason }}. The page's Input view has advice." }
      - alert: OffbeatLostRecords
        # A gap is usually found at start-up, so the counter's first sample is already above zero.
        expr: >-
          sum by (topic) (
            increase(offbeat_gap_records_total[30m]) > 0
            or (offbeat_gap_records_total > 0 unless offbeat_gap_records_total offset 30m)
          )
        labels: { severity: critical }
        annotations: { summary: "Records in {{ $labels.topic }} were deleted before they were read." }
      - alert: OffbeatRuleCannotFire
        # One worker may have no entity with the variable, so it takes all of them.
        expr: min by (rule) (offbeat_alert_rule_unable) == 1
        for: 30m
        labels: { severity: warning }
        annotations: { summary: "The alert rule {{ $labels.rule }} cannot fire. The page and the log say why." }
      - alert: OffbeatRulesFaulty
        expr: max(offbeat_alert_rules_faulty or offbeat_alert_rule_where_faulty) == 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Alert rules are not running as they are written. The page and the log say why." }
      - alert: OffbeatAlertsUndelivered
        expr: >-
          max by (rule) (offbeat_webhook_delay_seconds) > 120
          or sum by (rule) (increase(offbeat_webhook_refused_total[30m])) > 0
        labels: { severity: critical }
        annotations: { summary: "Alerts of {{ $labels.rule }} are not reaching its webhook. The log says why." }
      - alert: OffbeatTrainerFailing
        expr: sum(increase(offbeat_training_failures_total[6h])) > 1.5
        labels: { severity: warning }
        annotations: { summary: Training keeps failing. The last good model still serves. }

  - name: offbeat-quality
    rules:
      - alert: OffbeatDrift
        expr: sum by (kind) (offbeat_drift_episodes_open) > 0
        for: 5m
        labels: { severity: info }
        annotations: { summary: "A variable's {{ $labels.kind }} has changed. The page's Learning view says which." }
      - alert: OffbeatWorseThanPersistence
        expr: >-
          sum by (variable) (increase(offbeat_absolute_error_total[1d]))
          > 1.1 * (sum by (variable) (increase(offbeat_persistence_absolute_error_total[1d])) > 0)
          and sum by (variable) (increase(offbeat_scored_total[1d])) > 200
        for: 1h
        labels: { severity: warning }
        annotations: { summary: "Forecasts of {{ $labels.variable }} are over 10% worse than repeating its last value." }
      - alert: OffbeatLowCoverage
        expr: >-
          sum by (variable) (increase(offbeat_covered_total[1d])) / sum by (variable) (increase(offbeat_scored_total[1d]))
          < scalar(max(offbeat_interval_level)) - 0.1
          and sum by (variable) (increase(offbeat_scored_total[1d])) > 200
        for: 1h
        labels: { severity: warning }
        annotations: { summary: "The intervals of {{ $labels.variable }} cover ten points less than they should." }
