groups:
  - name: lastword
    rules:
      - alert: LastwordDown
        expr: up{job="lastword"} == 0 or absent(up{job="lastword"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: lastword cannot be scraped. It is down, is still loading, or refuses the key.

      - alert: LastwordModelHasNoWorker
        expr: max by (instance, model_name) (lastword_worker_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker of this model answers. The server's log says why.

      - alert: LastwordWorkerKeepsDying
        expr: increase(lastword_worker_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: A worker keeps being replaced. Look for a lack of memory or a GPU fault.

      - alert: LastwordRequestsFail
        expr: >
          sum by (instance) (rate(lastword_key_requests_total{status="500"}[5m]))
          / sum by (instance) (rate(lastword_key_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests end in a server error.

      - alert: LastwordRefusesForCapacity
        expr: >
          sum by (instance) (rate(lastword_key_requests_total{status="503"}[5m]))
          / sum by (instance) (rate(lastword_key_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests get 503. Add capacity, or limit the busiest key.

      - alert: LastwordQueueStays
        expr: sum by (instance, model_name) (vllm:num_requests_waiting) > 8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests have been queueing for ten minutes. Add replicas or hosts.

      - alert: LastwordSlowFirstToken
        expr: >
          histogram_quantile(0.95, sum by (le, model_name) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 10 s for its first token.

      - alert: LastwordCacheTooSmall
        expr: rate(vllm:num_preemptions_total[5m]) > 0.1 and vllm:kv_cache_usage_perc > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replies are set aside for lack of cache. Raise cache_tokens or lower max_running.

      - alert: LastwordRepliesWithoutAnswer
        expr: >
          sum by (model_name) (rate(lastword_reasoning_only_replies_total[15m]))
          / sum by (model_name) (rate(lastword_endings_total[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of replies are all reasoning. Set answer_reserve_tokens, or raise callers' budgets.
