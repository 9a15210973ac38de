# For a Prometheus job named `assent`. Check changes with `promtool test rules alerts.test.yml`.
groups:
  - name: assent
    rules:
      # Set this to the minimum number of transactions expected to finish per minute.
      - record: assent:expected_per_minute
        expr: vector(0)
      - alert: AssentDown
        expr: up{job="assent"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          runbook: docs/runbook.md#assentdown
      - alert: AssentStoreDown
        expr: assent_problem{code="STORE_DOWN"}
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to the store"
          runbook: docs/runbook.md#assentstoredown
      - alert: AssentParked
        expr: max(assent_parked_transactions) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} transactions are parked and need an operator"
          runbook: docs/runbook.md#assentparked
      - alert: AssentDegraded
        expr: max by (code, subject) (assent_problem{code!~"STORE_DOWN|PARKED|DEAD_LETTERS"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.code }} {{ $labels.subject }}"
          runbook: docs/runbook.md#assentdegraded
      - alert: AssentDeadLetters
        expr: max by (sink) (assent_dead_letters) > 50
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sink }} has rejected {{ $value }} events"
          runbook: docs/runbook.md#assentdeadletters
      - alert: AssentSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(assent_transaction_seconds_bucket[5m]))) > 5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "1% of transactions take over 5 s"
          runbook: docs/runbook.md#assentslow
      - alert: AssentSlow
        expr: histogram_quantile(0.95, sum by (le) (rate(assent_transaction_seconds_bucket[5m]))) > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "5% of transactions take over 2 s"
          runbook: docs/runbook.md#assentslow
      - alert: AssentParticipantErrors
        expr: 60 * sum by (participant) (rate(assent_calls_total{answer=~"retry|unknown|cannot-tell"}[5m])) > 50
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Over 50 calls per minute to {{ $labels.participant }} fail"
          runbook: docs/runbook.md#assentparticipanterrors
      - alert: AssentParticipantErrors
        expr: 60 * sum by (participant) (rate(assent_calls_total{answer=~"retry|unknown|cannot-tell"}[5m])) > 5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Over 5 calls per minute to {{ $labels.participant }} fail"
          runbook: docs/runbook.md#assentparticipanterrors
      - alert: AssentRetries
        expr: 60 * sum by (participant) (rate(assent_calls_total{repeat="true"}[5m])) > 10
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Over 10 calls per minute to {{ $labels.participant }} are retries"
          runbook: docs/runbook.md#assentretries
      - alert: AssentInfrastructureErrors
        expr: 60 * sum(rate(assent_errors_total{class="infrastructure"}[5m])) > 20
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Over 20 requests per minute fail with infrastructure errors"
          runbook: docs/runbook.md#assentinfrastructureerrors
      - alert: AssentInfrastructureErrors
        expr: 60 * sum(rate(assent_errors_total{class="infrastructure"}[5m])) > 5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Over 5 requests per minute fail with infrastructure errors"
          runbook: docs/runbook.md#assentinfrastructureerrors
      - alert: AssentManyOpen
        expr: max(assent_open_transactions) > 1000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} transactions are open"
          runbook: docs/runbook.md#assentmanyopen
      - alert: AssentThroughputLow
        expr: 60 * sum(rate(assent_transaction_seconds_count[10m])) < on () assent:expected_per_minute
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Fewer transactions are finishing than expected"
          runbook: docs/runbook.md#assentthroughputlow
