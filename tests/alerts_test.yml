# For `promtool test rules`. Each rule fires for its own trouble, and for no other.
rule_files: [../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy pair of workers, though one alone looks bad on a few scores
    interval: 1m
    input_series:
      - { series: 'up{job="offbeat",instance="a"}', values: 1x130 }
      - { series: 'up{job="offbeat",instance="b"}', values: 1x130 }
      - { series: 'offbeat_ready{instance="a"}', values: 0 0 1x128 }
      - { series: 'offbeat_consumer_lag{instance="a"}', values: 900000-6000x130 }
      - { series: 'offbeat_readings_total{instance="a"}', values: 0+6000x130 }
      - { series: 'offbeat_rejected_total{instance="a",reason="bad_time"}', values: 0+6x130 }
      - { series: 'offbeat_forecast_latency_seconds_bucket{le="1"}', values: 0+100x130 }
      - { series: 'offbeat_forecast_latency_seconds_bucket{le="+Inf"}', values: 0+100x130 }
      - { series: 'offbeat_training_failures_total{instance="a"}', values: 0x60 1x70 }
      - { series: 'offbeat_drift_episodes_open{kind="noise"}', values: 0x130 }
      - { series: 'offbeat_alert_rule_unable{instance="a",rule="low"}', values: 0x130 }
      - { series: 'offbeat_webhook_delay_seconds{rule="low"}', values: 0x120 30x10 }
      - { series: 'offbeat_alert_rule_unable{instance="b",rule="low"}', values: 1x130 }
      - { series: offbeat_interval_level, values: 0.9x130 }
      - { series: 'offbeat_scored_total{instance="a",variable="HR"}', values: 0+100x130 }
      - { series: 'offbeat_scored_total{instance="b",variable="HR"}', values: 0+2x130 }
      - { series: 'offbeat_covered_total{instance="a",variable="HR"}', values: 0+90x130 }
      - { series: 'offbeat_covered_total{instance="b",variable="HR"}', values: 0x130 }
      - { series: 'offbeat_absolute_error_total{instance="a",variable="HR"}', values: 0+400x130 }
      - { series: 'offbeat_absolute_error_total{instance="b",variable="HR"}', values: 0+30x130 }
      - { series: 'offbeat_persistence_absolute_error_total{instance="a",variable="HR"}', values: 0+500x130 }
      - { series: 'offbeat_persistence_absolute_error_total{instance="b",variable="HR"}', values: 0+10x130 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 120m, exp_samples: [] }

  - name: one worker vanishes, and then the other
    interval: 1m
    input_series:
      - { series: 'up{job="offbeat",instance="a"}', values: 1x40 stale }
      - { series: 'up{job="offbeat",instance="b"}', values: 1x10 stale }
    promql_expr_test:
      - { expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 15m, exp_samples: &down [{ labels: '{alertname="OffbeatWorkerDown"}', value: 1 }] }
      - { expr: *firing, eval_time: 35m, exp_samples: [] }
      - { expr: *firing, eval_time: 45m, exp_samples: *down }

  - name: one worker's share of the feed stops, then all of it, and it comes back after both have been restarted
    interval: 1m
    input_series:
      - { series: 'up{job="offbeat",instance="a"}', values: 1x300 }
      - { series: 'offbeat_readings_total{instance="a"}', values: 0+600x10 6000x69 0x219 }
      - { series: 'offbeat_readings_total{instance="b"}', values: 0+600x40 24000x49 stale }
      - { series: 'offbeat_readings_total{instance="c"}', values: _x94 0x185 600+600x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 40m, exp_samples: [] }
      - { expr: *firing, eval_time: 52m, exp_samples: [] }
      - { expr: *firing, eval_time: 56m, exp_samples: [{ labels: '{alertname="OffbeatFeedStopped"}', value: 1 }] }
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[220m30s]) > bool 220', eval_time: 277m, exp_samples: [{ labels: '{alertname="OffbeatFeedStopped",alertstate="firing",severity="critical"}', value: 1 }] }
      - { expr: *firing, eval_time: 283m, exp_samples: [] }

  - name: a worker starts with a gap already counted, and then comes and goes
    interval: 1m
    input_series:
      - { series: 'up{job="offbeat",instance="a"}', values: 1x70 }
      - { series: 'offbeat_gap_records_total{topic="readings"}', values: _x5 50x65 }
      - { series: 'offbeat_ready{instance="a"}', values: 1x45 0 1 0 1 0 1 0 1 0 1 0 1 0 1 1x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 10m, exp_samples: [{ labels: '{alertname="OffbeatLostRecords"}', value: 1 }] }
      - { expr: *firing, eval_time: 45m, exp_samples: [] }
      - { expr: *firing, eval_time: 59m, exp_samples: [{ labels: '{alertname="OffbeatNotReady"}', value: 1 }] }

  - name: everything else goes wrong
    interval: 1m
    input_series:
      - { series: 'up{job="offbeat",instance="a"}', values: 1x130 }
      - { series: 'offbeat_ready{instance="a"}', values: 0x130 }
      - { series: 'offbeat_consumer_lag{instance="a"}', values: 0+1000x130 }
      - { series: 'offbeat_readings_total{instance="a"}', values: 0+600x130 }
      - { series: 'offbeat_rejected_total{instance="a",reason="bad_time"}', values: 0+60x130 }
      - { series: 'offbeat_rejected_total{instance="a",reason="future"}', values: 0+1x130 }
      - { series: 'offbeat_gap_records_total{topic="readings"}', values: 0x110 50x20 }
      - { series: 'offbeat_forecast_latency_seconds_bucket{le="1"}', values: 0+90x130 }
      - { series: 'offbeat_forecast_latency_seconds_bucket{le="30"}', values: 0+100x130 }
      - { series: 'offbeat_forecast_latency_seconds_bucket{le="+Inf"}', values: 0+100x130 }
      - { series: 'offbeat_training_failures_total{instance="a"}', values: 0x30 1x30 2x70 }
      - { series: 'offbeat_drift_episodes_open{kind="noise"}', values: 1x130 }
      - { series: 'offbeat_alert_rule_unable{instance="a",rule="low"}', values: 1x130 }
      - { series: 'offbeat_alert_rules_faulty{instance="a"}', values: 0x130 }
      - { series: 'offbeat_alert_rule_where_faulty{instance="a",rule="low"}', values: 1x130 }
      - { series: 'offbeat_webhook_delay_seconds{rule="low"}', values: 0+60x130 }
      - { series: offbeat_interval_level, values: 0.9x130 }
      - { series: 'offbeat_scored_total{variable="HR"}', values: 0+100x130 }
      - { series: 'offbeat_covered_total{variable="HR"}', values: 0+70x130 }
      - { series: 'offbeat_absolute_error_total{variable="HR"}', values: 0+600x130 }
      - { series: 'offbeat_persistence_absolute_error_total{variable="HR"}', values: 0+500x130 }
    promql_expr_test:
      - expr: *firing
        eval_time: 120m
        exp_samples:
          - { labels: '{alertname="OffbeatNotReady"}', value: 1 }
          - { labels: '{alertname="OffbeatLagging"}', value: 1 }
          - { labels: '{alertname="OffbeatSlow"}', value: 1 }
          - { labels: '{alertname="OffbeatRejecting"}', value: 1 }
          - { labels: '{alertname="OffbeatLostRecords"}', value: 1 }
          - { labels: '{alertname="OffbeatRuleCannotFire"}', value: 1 }
          - { labels: '{alertname="OffbeatRulesFaulty"}', value: 1 }
          - { labels: '{alertname="OffbeatAlertsUndelivered"}', value: 1 }
          - { labels: '{alertname="OffbeatTrainerFailing"}', value: 1 }
          - { labels: '{alertname="OffbeatDrift"}', value: 1 }
          - { labels: '{alertname="OffbeatWorseThanPersistence"}', value: 1 }
          - { labels: '{alertname="OffbeatLowCoverage"}', value: 1 }
