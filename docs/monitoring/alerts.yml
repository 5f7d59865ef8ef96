groups:
  - name: ascend_spec
    rules:
      # A draft that a grammar cut before it was verified says nothing against the drafter.
      - record: engine:spec_verified_drafts:rate5m
        expr: >
          rate(vllm:spec_decode_num_drafts_total[5m]) - ignoring (model_name) group_left
          sum without (kind, context, accepted) (rate(ascend_spec:drafts_total{accepted="-1"}[5m]))
          or rate(vllm:spec_decode_num_drafts_total[5m])

      # For each engine, where enough drafts were verified to tell.
      - record: engine:spec_accepted_per_draft:rate5m
        expr: >
          rate(vllm:spec_decode_num_accepted_tokens_total[5m])
          / engine:spec_verified_drafts:rate5m
          and engine:spec_verified_drafts:rate5m * 300 >= 200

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

      # Where other engines of the same model have it.
      - alert: SpecEngineWithoutPlugin
        expr: >
          (vllm:spec_decode_num_drafts_total unless on (instance, engine) ascend_spec:info)
          and on (model_name)
          (vllm:spec_decode_num_drafts_total and on (instance, engine) ascend_spec:info)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.engine }} of {{ $labels.instance }} runs without the plugin. Run ascend-spec doctor --url.

      # Leave this one out on 310P, and where an option of yours keeps the host's sampler.
      - alert: SpecFellBackToTorch
        expr: ascend_spec:info{backend=~"torch|host"}
        for: 1m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} samples with the {{ $labels.backend }} back end, and not the kernels. Its start-up log says why."
