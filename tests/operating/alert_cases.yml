# For `promtool test rules`. A sample a minute. Each case lists all that fires, so a quiet
# neighbour beside each fault shows what must not.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: a manager
    interval: 1m
    input_series:
      - { series: 'up{job="tollhouse", instance="down"}', values: 0x20 }
      - { series: 'up{job="tollhouse-ledger", instance="puller"}', values: 0x20 }
      - { series: 'up{job="tollhouse", instance="restarted"}', values: 1x18 0 0 }
      - { series: 'up{job="other", instance="other"}', values: 0x20 }
      - { series: 'tollhouse_fee_store_writable{instance="full"}', values: 0x20 }
      - { series: 'tollhouse_fee_store_writable{instance="well"}', values: 1x20 }
      - { series: 'tollhouse_refusals_total{instance="full", code="billing_backlog"}', values: 0+5x20 }
      - { series: 'tollhouse_refusals_total{instance="new", code="awaiting_balances"}', values: 0+5x20 }
      - { series: 'tollhouse_refusals_total{instance="well", code="awaiting_balances"}', values: 0x17 9x2 }
      - { series: 'tollhouse_refusals_total{instance="well", code="approval_required"}', values: 0+50x20 }
      - { series: 'tollhouse_oldest_fee_age_seconds{instance="forgotten"}', values: 0+60x20 }
      - { series: 'tollhouse_oldest_fee_age_seconds{instance="well"}', values: 2x20 }
      - { series: 'enclave_os_container_status{name="failed"}', values: 0x20 }
      - { series: 'enclave_os_container_status{name="unhealthy"}', values: 3x20 }
      - { series: 'enclave_os_container_status{name="running"}', values: 1x20 }
      - { series: 'enclave_os_container_status{name="healthy"}', values: 2x20 }
      - { series: 'enclave_os_container_status{name="starting"}', values: _x15 0x5 }
      - { series: 'enclave_os_api_requests_total{instance="flaky", path="app"}', values: 0+100x20 }
      - { series: 'enclave_os_api_requests_total{instance="flaky", path="other"}', values: 0+900x20 }
      - { series: 'tollhouse_refusals_total{instance="flaky", code="app_failed"}', values: 0+3x20 }
      - { series: 'tollhouse_refusals_total{instance="flaky", code="app_timeout"}', values: 0+3x20 }
      - { series: 'enclave_os_api_requests_total{instance="well", path="app"}', values: 0+100x20 }
      - { series: 'tollhouse_refusals_total{instance="well", code="app_failed"}', values: 0+4x20 }
      - { series: 'tollhouse_share_full_total{share="connections"}', values: 0+1x20 }
      - { series: 'tollhouse_share_full_total{share="stored_bytes"}', values: 0+1x20 }
    promql_expr_test:
      - eval_time: 20m
        expr: &firing sum without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - { value: 1, labels: '{alertname="TollhouseDown", instance="down"}' }
          - { value: 1, labels: '{alertname="TollhouseDown", instance="puller"}' }
          - { value: 1, labels: '{alertname="TollhouseFeeStoreUnwritable", instance="full"}' }
          - { value: 1, labels: '{alertname="TollhouseSalesRefused", instance="full", code="billing_backlog"}' }
          - { value: 1, labels: '{alertname="TollhouseSalesRefused", instance="new", code="awaiting_balances"}' }
          - { value: 1, labels: '{alertname="TollhouseFeesNotPulled", instance="forgotten"}' }
          - { value: 1, labels: '{alertname="TollhouseAppDown", name="failed"}' }
          - { value: 1, labels: '{alertname="TollhouseAppDown", name="unhealthy"}' }
          - { value: 1, labels: '{alertname="TollhouseCallsFailing", instance="flaky"}' }
          - { value: 1, labels: '{alertname="TollhouseShareFull", share="connections"}' }

  - name: a puller
    interval: 1m
    input_series:
      - { series: 'tollhouse_ledger_up{manager="refusing"}', values: 0x90 }
      - { series: 'tollhouse_ledger_up{manager="hung"}', values: 1x90 }
      - { series: 'tollhouse_ledger_last_success_timestamp_seconds{manager="hung"}', values: 60x90 }
      - { series: 'tollhouse_ledger_up{manager="well"}', values: 1x90 }
      - { series: 'tollhouse_ledger_last_success_timestamp_seconds{manager="well"}', values: 0+60x90 }
      - { series: 'tollhouse_ledger_behind{manager="busy"}', values: 1x90 }
      - { series: 'tollhouse_ledger_behind{manager="well"}', values: 0x80 1x9 }
      - { series: 'tollhouse_ledger_parked_events{instance="a"}', values: 3x90 }
      - { series: 'tollhouse_ledger_parked_events{instance="b"}', values: 0x90 }
      - { series: 'tollhouse_ledger_incidents_total{manager="lately", kind="gap"}', values: 0x80 1x9 }
      - { series: 'tollhouse_ledger_incidents_total{manager="at start", kind="gap"}', values: _x80 1x10 }
      - { series: 'tollhouse_ledger_incidents_total{manager="long ago", kind="gap"}', values: 0 1x89 }
      - { series: 'tollhouse_ledger_incidents_total{manager="well", kind="gap"}', values: _x80 0x10 }
    promql_expr_test:
      - eval_time: 90m
        expr: *firing
        exp_samples:
          - { value: 1, labels: '{alertname="TollhousePullsFailing", manager="refusing"}' }
          - { value: 1, labels: '{alertname="TollhousePullsFailing", manager="hung"}' }
          - { value: 1, labels: '{alertname="TollhouseLedgerBehind", manager="busy"}' }
          - { value: 1, labels: '{alertname="TollhouseFeesParked", instance="a"}' }
          - { value: 1, labels: '{alertname="TollhouseFeedBroken", manager="lately", kind="gap"}' }
          - { value: 1, labels: '{alertname="TollhouseFeedBroken", manager="at start", kind="gap"}' }
    alert_rule_test:
      - eval_time: 90m
        alertname: TollhouseFeesParked
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "Fees could not be settled: 3 parked." }
