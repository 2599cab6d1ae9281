# docs/operating.md says what to do about each.
groups:
  - name: tollhouse
    rules:
      - alert: TollhouseDown
        expr: up{job=~"tollhouse|tollhouse-ledger"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: TollhouseFeeStoreUnwritable
        expr: tollhouse_fee_store_writable == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot store fees."

      - alert: TollhouseSalesRefused
        expr: rate(tollhouse_refusals_total{code=~"billing_backlog|awaiting_balances"}[2m]) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses priced calls: {{ $labels.code }}."

      - alert: TollhouseFeesNotPulled
        expr: tollhouse_oldest_fee_age_seconds > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} holds fees that no ledger has taken."

      - alert: TollhouseAppDown
        # 1 is running, and 2 healthy. A start may take 5 minutes after the image is pulled.
        expr: enclave_os_container_status != 1 != 2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The app {{ $labels.name }} on {{ $labels.instance }} is not serving."

      - alert: TollhouseCallsFailing
        expr: |
          sum by (job, instance) (
            rate(tollhouse_refusals_total{code=~"app_failed|app_unreachable|app_timeout"}[5m])
          )
          / sum by (job, instance) (rate(enclave_os_api_requests_total{path="app"}[5m]))
          > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Apps on {{ $labels.instance }} leave over 5% of calls unanswered."

      - alert: TollhouseShareFull
        # Under heavy traffic, stored_bytes only means that answers are kept for less than a day.
        expr: rate(tollhouse_share_full_total{share!="stored_bytes"}[5m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is short of {{ $labels.share }}."

  - name: tollhouse-ledger
    rules:
      - alert: TollhousePullsFailing
        # The second part is for a puller that hangs, and so reports no failure.
        expr: |
          tollhouse_ledger_up == 0
          or time() - tollhouse_ledger_last_success_timestamp_seconds > 600
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "No pull from {{ $labels.manager }} succeeds."

      - alert: TollhouseLedgerBehind
        expr: tollhouse_ledger_behind == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The ledger does not catch up with {{ $labels.manager }}."

      - alert: TollhouseFeesParked
        expr: tollhouse_ledger_parked_events > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Fees could not be settled: {{ $value }} parked."

      - alert: TollhouseFeedBroken
        # The second part is for a break that a new puller finds before it is first scraped.
        expr: |
          increase(tollhouse_ledger_incidents_total[1h]) > 0
          or (tollhouse_ledger_incidents_total > 0 unless tollhouse_ledger_incidents_total offset 1h)
        labels: { severity: warning }
        annotations:
          summary: "Fees of {{ $labels.manager }} may be lost: {{ $labels.kind }}."
