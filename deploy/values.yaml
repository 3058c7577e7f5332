# docs/installing.md has examples. Install one release in a namespace of its own.

# Scopes everything on NATS. Clusters that share a NATS each need their own name.
cluster: default

image:
  # No image is published: build deploy/Dockerfile, and push it where your nodes can pull it.
  repository: kubebus
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Settings of every Deployment. `watcher`, `writer` and each of `workers` can override any of them: maps are
# merged, and lists are replaced. The CRD hook takes those for scheduling and security too, and the publisher takes `env`.
defaults:
  replicas: 2
  # Flags, as variables: {KUBEBUS_LOG: debug, OTEL_EXPORTER_OTLP_ENDPOINT: "http://collector.tracing:4318"}
  # One from a Secret: {TOKEN: {valueFrom: {secretKeyRef: {name: api, key: token}}}}
  env:
    KUBEBUS_LOG_FORMAT: json
  # No CPU limit: a throttled replica misses its renewals and loses its claims.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  autoscaling: {enabled: false, maxReplicas: 8, cpuUtilization: 300}
  nodeSelector: {}
  tolerations: []
  # The chart adds to it, so that no pod lands on a simulated node.
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  # These two are laid over the chart's own, which meet the `restricted` Pod Security level.
  podSecurityContext: {}
  securityContext: {}
  # These are passed on as in a pod's spec: command, args, envFrom, ports, volumeMounts, volumes, initContainers, hostAliases,
  # dnsConfig, dnsPolicy, runtimeClassName, schedulerName, terminationGracePeriodSeconds, topologySpreadConstraints.
  # `ingress` and `egress` are more rules for its NetworkPolicy.

watcher: {}
writer: {}

# The read-only console. It has no login and no Service: `kubectl port-forward deployment/kubebus-console 8090` reaches it.
# It takes the settings of `defaults` too. For links to traces, set KUBEBUS_CONSOLE_TRACE_URL in its `env`.
console:
  enabled: false
  replicas: 1

# grants.yaml has what the built-in workers may read and write. `feeds` and `rules` add to that.
workers:
  cluster-aggregator:
    enabled: true
    # Each kind that a Cluster's controlPlaneRef may name, at the version that its CRD's contract label gives.
    controlPlanes:
      - {group: controlplane.cluster.x-k8s.io, version: v1beta2, kind: KubeadmControlPlane, resource: kubeadmcontrolplanes}
  hash-checker:
    enabled: true
  leader-pool:
    enabled: true
    # Where the pools' Leases are. The release's namespace if empty.
    poolNamespace: ""
  lease-renewer:
    enabled: true
  pod-simulator:
    enabled: true
  pps-reconciler:
    enabled: true
    # Custom StatefulSet-like kinds: [{group: example.com, version: v1, kind: ShardSet, resource: shardsets}]
    workloads: []
    # The namespace of a kruise-configuration ConfigMap of your own. If empty, the chart makes one from `workloads`.
    kruiseNamespace: ""
  # A worker of your own. Without `image` it gets its grants and no Deployment.
  # greeter:
  #   image: example.com/greeter:1.0
  #   # For a worker in Python or Go: the chart runs `kubebus run` beside the image.
  #   sidecar: true
  #   feeds: [{kind: ConfigMap, resource: configmaps, namespace: shop, labels: {greet: "yes"}}]
  #   rules: [{apiGroups: [""], resources: [configmaps], verbs: [get, patch], namespace: shop}]
  #   # Entries of a webhook configuration, with `path` in place of clientConfig. So is mutatingWebhooks.
  #   validatingWebhooks: []

# Logs of a kind's changes, for any NATS client or a webhook. Each also takes the settings of `defaults`.
subscriptions: {}
  # rollouts:
  #   feed: {group: apps, kind: Deployment, resource: deployments, namespace: shop, labels: {tier: web}}
  #   fields: ["status.conditions[type=Progressing].reason"]
  #   retain: 24h
  #   # The log's size. Twice as much of NATS's volume is reserved for it.
  #   maxMib: 256
  #   # Makes the NATS user rollouts-reader, which may only read this log.
  #   reader: true
  #   webhook:
  #     url: https://chat.example.com/events
  #     # In place of `url`, for one that is a secret. Give `port` too, unless that is 443.
  #     urlFrom: {name: chat, key: url}
  #     # Keys of Secrets: a file of headers, and the authority that signed the receiver's certificate.
  #     headersFrom: {name: chat, key: headers}
  #     caFrom: {name: chat, key: ca.crt}

# The pools whose candidates may connect.
pools: {}
  # billing: {}
  # operator:
  #   # A Lease outside poolNamespace, or of another name.
  #   lease: {namespace: shop, name: operator-lock}
  #   # The kinds of `kubebus lead --apply`.
  #   applies: [{group: apps, kind: Deployment, resource: deployments, namespace: shop}]

# Whether feeds, rules and subscriptions may name Secrets. They are then stored in NATS, unencrypted.
allowSecrets: false

# A DaemonSet that publishes each node's static pod manifests. It mounts a host directory and runs as root,
# so its namespace cannot enforce the `baseline` or `restricted` Pod Security level.
manifests:
  enabled: false
  dir: /etc/kubernetes/manifests
  nodeSelector: {node-role.kubernetes.io/control-plane: ""}
  tolerations: [{operator: Exists}]
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}
  # For manifests that only another user may read: {capabilities: {add: [DAC_READ_SEARCH]}}
  securityContext: {}
  podSecurityContext: {}
  podLabels: {}
  podAnnotations: {}

crds:
  # Runs `kubebus crds --install` before each install and upgrade. It never replaces another project's CRD.
  install: true

# The admission webhooks of pps-reconciler, and of workers of your own.
webhooks:
  # Whether pps-reconciler has them.
  enabled: true
  # Where the pods listen. A private GKE cluster's firewall admits only 443 and 10250 from the control plane.
  port: 10250
  # With Ignore, a pod that is made while every replica is down starts unpinned, and loses its record.
  # A namespace that has no PersistentPodState has no pod refused for want of pps-reconciler, whatever this says.
  failurePolicy: Fail
  # Namespaces whose pods never wait for the webhook, besides kube-system and the release's.
  # List here whatever kubebus needs in order to start: your own NATS, DNS, the network plugin, storage.
  skipNamespaces: []
  certManager:
    enabled: false
    # A self-signed Issuer is made if empty.
    issuerRef: {}

nats:
  # The servers of a NATS of your own, separated by commas. If empty, the chart runs one.
  url: ""
  # Its JetStream domain, if `url` is a leaf node that uses another's JetStream.
  domain: ""
  auth:
    # password, nkey or creds. Each identity's credential is under that key in the Secret kubebus-user-<identity>.
    method: password
    # Whether the chart makes the passwords. If not, and for the other methods, you make those Secrets.
    generate: true
    # For nkey: each identity's public key.
    publicKeys: {}
  tls:
    # Can be false only for a NATS of your own.
    enabled: true
    # A Secret whose ca.crt the clients trust. A NATS of your own needs none if a public authority signed it.
    caSecret: ""
    # For the chart's NATS: a Secret with tls.crt, tls.key and ca.crt, instead of generated ones. Needs caSecret.
    serverSecret: ""
  # The rest is for the chart's NATS.
  # Without `alpine` in the name it is taken to have no shell, and so cannot reload users and certificates.
  image: nats:2.15.1-alpine
  replicas: 3
  maxPayload: 4MB
  storage:
    size: 10Gi
    # If false, an emptyDir: a pod that is replaced copies everything from its peers.
    persistent: true
    className: ""
  resources:
    requests: {cpu: 200m, memory: 512Mi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  podSecurityContext: {}
  securityContext: {}

networkPolicy:
  enabled: true
  # Who may read /metrics, and who may reach the chart's NATS besides the chart's pods, as NetworkPolicy peers.
  metricsFrom:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  natsFrom: []
  # The ports of the API server, and of a NATS of your own.
  apiServerPorts: [443, 6443, 8443]
  natsPorts: [4222]
  # The ports of the cluster's DNS pods. If empty: 53, and on OpenShift 5353 too.
  dnsPorts: []
  # More egress rules for every service, such as one for a trace collector.
  egress: []

monitoring:
  # Objects of the Prometheus Operator, and the labels by which your Prometheus selects them.
  podMonitor: false
  rules: false
  labels: {}
  # A ConfigMap labelled grafana_dashboard.
  dashboards: false
