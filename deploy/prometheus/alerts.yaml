# Alert rules for kubebus. docs/runbook.md has an entry for each.
#
# They group by the target label `namespace`, so installations in different namespaces alert apart.
groups:
  - name: kubebus-pipeline
    rules:
      - alert: KubebusServiceGone
        expr: |
          count by (namespace, service_name) (max_over_time(target_info{service_name=~"kubebus.*"}[6h]))
          unless count by (namespace, service_name) (target_info)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.service_name }} can be scraped."

      - alert: KubebusReplicaImpaired
        expr: sum by (namespace, identity) (kubebus_replica_impaired) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replicas of {{ $labels.identity }} cannot do their work."

      - alert: KubebusNatsServerCutOff
        expr: sum by (namespace) (increase(kubebus_nats_moves_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Clients left a NATS server that could not serve them."

      - alert: KubebusFeedTooLarge
        expr: sum by (namespace) (increase(kubebus_feed_evictions_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A feed does not fit in NATS's store."

      - alert: KubebusFeedStalled
        expr: max by (namespace, worker, feed) (kubebus_cache_stalled) == 1
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} has had no mark of the feed {{ $labels.feed }} for 30 seconds."

      - alert: KubebusFeedIncomplete
        expr: min by (namespace, worker, feed) (kubebus_cache_complete) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The feed {{ $labels.feed }} has been unknown to {{ $labels.worker }} for 5 minutes."

      - alert: KubebusObjectUnreadable
        expr: sum by (namespace, worker, feed) (increase(kubebus_cache_unreadable_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} could not read an object of the feed {{ $labels.feed }}."

      - alert: KubebusShardsUnowned
        expr: sum by (namespace, worker) (kubebus_shards) < 64
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} holds only {{ $value }} of its 64 shards."

      - alert: KubebusQueueBacklog
        expr: sum by (namespace, worker) (kubebus_queue_keys) > 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} has {{ $value }} keys waiting."

      - alert: KubebusSlowToWrite
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, worker, le) (rate(kubebus_change_to_write_duration_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in a hundred changes takes {{ $labels.worker }} more than 5 seconds to act on."

      - alert: KubebusReconcilesFailing
        expr: sum by (namespace, worker) (rate(kubebus_reconciles_total{outcome="failed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Passes of {{ $labels.worker }} keep failing."

      - alert: KubebusKeysFailing
        expr: sum by (namespace, worker) (kubebus_keys_failing) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps failing for {{ $value }} keys."

      - alert: KubebusKeysWaiting
        expr: |
          sum by (namespace, worker) (kubebus_keys_waiting) > 0
          unless on (namespace, worker) kubebus_worker_held == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} keys of {{ $labels.worker }} cannot go on."

      - alert: KubebusKeysHot
        expr: sum by (namespace, worker) (kubebus_keys_hot) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps writing for {{ $value }} keys."

  - name: kubebus-writer
    rules:
      - alert: KubebusHeartbeatsFailing
        expr: |
          sum by (namespace, worker) (rate(kubebus_intents_total{verb="heartbeat", outcome!~"ok|conflict"}[2m]))
          / sum by (namespace, worker) (rate(kubebus_intents_total{verb="heartbeat"}[2m])) > 0.05
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the Lease renewals of {{ $labels.worker }} fail."

      - alert: KubebusWritesRefused
        expr: |
          sum by (namespace, worker, outcome) (rate(
            kubebus_intents_total{verb!="dry-run", outcome=~"forbidden|invalid|not-allowed|too-large"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Intents of {{ $labels.worker }} keep being refused as {{ $labels.outcome }}."

      - alert: KubebusIntentsDropped
        expr: sum by (namespace, reason) (rate(kubebus_intents_dropped_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The writer keeps dropping intents: {{ $labels.reason }}."

      - alert: KubebusApiServerFailing
        expr: |
          sum by (namespace) (
            rate(http_client_request_duration_seconds_count{error_type=~"429|5..|timeout|unreachable"}[5m])
            and on (instance) target_info{service_name=~"kubebus.*"})
          / sum by (namespace) (
            rate(http_client_request_duration_seconds_count[5m])
            and on (instance) target_info{service_name=~"kubebus.*"}) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to the API server fail."

      - alert: KubebusAuditRecordsLost
        expr: sum by (namespace) (increase(kubebus_audit_dropped_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Some writes have no audit record."

      - alert: KubebusWorkerHeld
        expr: max by (namespace, worker) (kubebus_worker_held{by="breaker"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "The breaker stopped {{ $labels.worker }}, which was deleting en masse."

      - alert: KubebusWorkerPaused
        expr: max by (namespace, worker) (kubebus_worker_held{by="operator"}) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} has been paused for an hour."

      - alert: KubebusFight
        expr: max by (namespace, worker) (kubebus_fights) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Another controller keeps reverting the writes of {{ $labels.worker }}."

  - name: kubebus-subscriptions
    rules:
      - alert: KubebusSubscriptionStalled
        expr: max by (namespace, subscription) (kubebus_subscription_stalled) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} is not logging changes as they happen."

      - alert: KubebusSubscriptionGap
        expr: sum by (namespace, subscription) (increase(kubebus_subscription_events_total{type="gap"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Consumers of {{ $labels.subscription }} may have missed events."

      - alert: KubebusWebhookStuck
        expr: max by (namespace, subscription) (max_over_time(kubebus_subscription_stuck[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The webhook of {{ $labels.subscription }} does not accept the events of {{ $value }} objects."

  - name: kubebus-workers
    rules:
      - alert: KubebusStaticPodsDiffer
        expr: sum by (namespace, finding) (kubebus_mirror_findings) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "hash-checker has {{ $value }} lasting findings of the kind {{ $labels.finding }}."
