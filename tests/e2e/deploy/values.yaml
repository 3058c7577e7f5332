# What the scenario adds to the chart's defaults.
nats: {replicas: 1}
manifests: {enabled: true}
workers:
  pps-reconciler:
    workloads: [{group: example.com, version: v1, kind: ShardSet, resource: shardsets}]
  greeter:
    feeds: [{kind: ConfigMap, resource: configmaps, namespace: shop, labels: {greet: "yes", app: shop}}]
    rules: [{apiGroups: [""], resources: [configmaps], verbs: [get, patch], namespace: shop}]
pools:
  billing:
    lease: {namespace: shop, name: billing-lock}
  applier:
    applies: [{kind: ConfigMap, resource: configmaps, namespace: shop}]
subscriptions:
  notices:
    feed: {kind: ConfigMap, resource: configmaps, namespace: shop, labels: {notice: "yes", app: shop}}
    fields: [data]
    maxMib: 8
    reader: true
console: {enabled: true}
