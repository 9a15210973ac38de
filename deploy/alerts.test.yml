rule_files: [alerts.yml]
tests:
  # At or just below every threshold: no alert fires.
  - interval: 1m
    input_series:
      - {series: 'up{job="assent"}', values: 1x30}
      - {series: 'assent_parked_transactions', values: 0x30}
      - {series: 'assent_dead_letters{sink="s"}', values: 50x30}
      - {series: 'assent_open_transactions', values: 1000x30}
      - {series: 'assent_transaction_seconds_bucket{le="2.0"}', values: 0+100x30}
      - {series: 'assent_transaction_seconds_bucket{le="5.0"}', values: 0+100x30}
      - {series: 'assent_transaction_seconds_bucket{le="30.0"}', values: 0+100x30}
      - {series: 'assent_transaction_seconds_bucket{le="+Inf"}', values: 0+100x30}
      - {series: 'assent_transaction_seconds_count', values: 0+100x30}
      - {series: 'assent_calls_total{participant="p",answer="unknown",repeat="true"}', values: 0+4x30}
      - {series: 'assent_errors_total{class="infrastructure"}', values: 0+4x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
  # Above every threshold: all alerts fire except AssentThroughputLow, which is disabled by default.
  - interval: 1m
    input_series:
      - {series: 'up{job="assent"}', values: 0x30}
      - {series: 'assent_parked_transactions', values: 1x30}
      - {series: 'assent_dead_letters{sink="s"}', values: 51x30}
      - {series: 'assent_open_transactions', values: 1001x30}
      - {series: 'assent_transaction_seconds_bucket{le="2.0"}', values: 0+90x30}
      - {series: 'assent_transaction_seconds_bucket{le="5.0"}', values: 0+90x30}
      - {series: 'assent_transaction_seconds_bucket{le="30.0"}', values: 0+100x30}
      - {series: 'assent_transaction_seconds_bucket{le="+Inf"}', values: 0+100x30}
      - {series: 'assent_transaction_seconds_count', values: 0+100x30}
      - {series: 'assent_calls_total{participant="p",answer="unknown",repeat="true"}', values: 0+51x30}
      - {series: 'assent_errors_total{class="infrastructure"}', values: 0+21x30}
      - {series: 'assent_problem{code="STORE_DOWN"}', values: 1x30}
      - {series: 'assent_problem{code="SINK_DOWN",subject="s"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="AssentDown"}', value: 1}
          - {labels: '{alertname="AssentStoreDown"}', value: 1}
          - {labels: '{alertname="AssentParked"}', value: 1}
          - {labels: '{alertname="AssentDegraded"}', value: 1}
          - {labels: '{alertname="AssentDeadLetters"}', value: 1}
          - {labels: '{alertname="AssentSlow"}', value: 2}
          - {labels: '{alertname="AssentParticipantErrors"}', value: 2}
          - {labels: '{alertname="AssentRetries"}', value: 1}
          - {labels: '{alertname="AssentInfrastructureErrors"}', value: 2}
          - {labels: '{alertname="AssentManyOpen"}', value: 1}
