groups:
  - name: baton
    rules:
      - alert: BatonProcessDown
        expr: up{job="baton"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} does not answer. See `baton ps` and its log."

      - alert: BatonModelNotReady
        expr: dynamo_frontend_model_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} lacks the workers that it needs."

      - alert: BatonRequestsFailing
        # Those that the client got wrong, or gave up, are left out.
        expr: >
          sum by (graph, model) (rate(dynamo_frontend_requests_total{status="error", error_type!~"validation|not_found|cancelled"}[5m]))
          / sum by (graph, model) (rate(dynamo_frontend_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests for {{ $labels.model }} to {{ $labels.graph }} fail."

      - alert: BatonHandoffsRecomputed
        expr: >
          sum by (graph, worker) (rate(baton_kv_transfers_total{outcome="recomputed"}[5m]))
          / sum by (graph, worker) (rate(baton_kv_transfers_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} computes prompts again instead of pulling them. Its log says why."

      - alert: BatonSlowTransport
        # The limits of `baton top`: a small pull is all latency, so it must also take long.
        expr: >
          0 < rate(baton_kv_transfer_bytes_total[5m]) / rate(baton_kv_transfer_seconds_sum[5m]) < 1e9
          and rate(baton_kv_transfer_seconds_sum[5m]) / rate(baton_kv_transfer_seconds_count[5m]) >= 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} pulls KV cache at under 1 GB/s. Check UCX_TLS and UCX_NET_DEVICES."

      - alert: BatonLeasesExpiring
        expr: increase(baton_kv_expired_leases_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Decode workers do not collect what {{ $labels.worker }} computes."

      - alert: BatonBlocksLeaked
        expr: >
          sum by (graph, worker) (min_over_time(baton_kv_blocks{state="active"}[5m])) > 0
          and sum by (graph, worker) (max_over_time(baton_requests[5m])) == 0
          and sum by (graph, worker) (increase(baton_prompt_tokens_total[5m])) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} holds KV blocks with no request open."

      - alert: BatonPreempting
        expr: rate(baton_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV pool of {{ $labels.worker }} is too small for its load."

      - alert: BatonLongQueue
        expr: histogram_quantile(0.9, rate(baton_queue_time_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait over 5 s at {{ $labels.worker }}. Add a {{ $labels.role }} worker."

      - alert: BatonKvEventsRejected
        expr: sum by (graph) (rate(dynamo_component_kv_cache_events_applied{status!="ok"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "KV events do not fit the index of the router of {{ $labels.graph }}, so some were lost."

      - alert: BatonRouterBlind
        # Workers find prefixes that the router did not expect: their events are off, or get lost.
        expr: >
          sum by (graph) (rate(dynamo_component_router_kv_hit_rate_sum[10m]))
          / sum by (graph) (rate(dynamo_component_router_kv_hit_rate_count[10m])) < 0.01
          and sum by (graph) (rate(baton_prompt_tokens_total{role!="decode", source="cached"}[10m]))
          / sum by (graph) (rate(baton_prompt_tokens_total{role!="decode"}[10m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The router of {{ $labels.graph }} does not know what its workers have cached."
