groups:
  - name: ascend_spec
    rules:
      # For each engine, where enough drafts were made to tell.
      - record: engine:spec_accepted_per_draft:rate5m
        expr: >
          rate(vllm:spec_decode_num_accepted_tokens_total[5m])
          / rate(vllm:spec_decode_num_drafts_total[5m])
          and increase(vllm:spec_decode_num_drafts_total[5m]) >= 200

      - alert: SpecAcceptanceCollapsed
        expr: >
          engine:spec_accepted_per_draft:rate5m < 0.1
          or engine:spec_accepted_per_draft:rate5m
          < 0.5 * avg_over_time(engine:spec_accepted_per_draft:rate5m[1d] offset 10m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Few drafts are accepted on {{ $labels.instance }}. Run ascend-spec acceptance --url.

      - alert: SpecReplicaApartFromItsFleet
        expr: >
          engine:spec_accepted_per_draft:rate5m < on (model_name) group_left
          0.6 * quantile by (model_name) (0.75, engine:spec_accepted_per_draft:rate5m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} accepts far fewer drafts than its fleet. Compare its weights and image."

      - alert: SpecRequestsFailed
        expr: increase(ascend_spec:failed_requests_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests on {{ $labels.instance }} failed for {{ $labels.cause }}. Its log names them.

      # Leave this one out on 310P, which has no other back end.
      - alert: SpecFellBackToTorch
        expr: ascend_spec:info{backend="torch"}
        for: 1m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} samples with the slower torch back end. Its start-up log says why."
