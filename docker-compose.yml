# kubebus on one machine, to try and to develop with: NATS has no authentication here. See docs/installing.md.
name: kubebus

include:
  # The service `cluster`: a local control plane, or with KUBEBUS_KUBECONFIG set, a cluster of your own.
  - deploy/compose/${KUBEBUS_KUBECONFIG:+own-}cluster.yml

x-environment: &environment
  NATS_URL: nats://nats:4222
  KUBEBUS_HTTP_ADDR: 0.0.0.0:8080
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4318/v1/traces

x-worker: &worker
  image: ${KUBEBUS_IMAGE:-kubebus:0.1.0}
  pull_policy: ${KUBEBUS_PULL_POLICY:-never}
  environment: *environment
  healthcheck: {test: [CMD, kubebus, probe], interval: 5s, timeout: 10s, start_period: 2m}
  depends_on: [nats, watcher, writer]
  restart: unless-stopped
  stop_grace_period: 20s
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-core: &core
  <<: *worker
  environment: {<<: *environment, KUBECONFIG: /cluster/kubeconfig}
  volumes: ["kubeconfig:/cluster:ro"]
  depends_on:
    nats: {condition: service_started}
    cluster: {condition: service_healthy}

services:
  watcher:
    <<: *core
    command: [watcher]
    # The others use the image that this builds.
    build: {context: ., dockerfile: deploy/Dockerfile}
  writer: {<<: *core, command: [writer]}
  cluster-aggregator: {<<: *worker, command: [cluster-aggregator]}
  hash-checker: {<<: *worker, command: [hash-checker]}
  leader-pool: {<<: *worker, command: [leader-pool]}
  lease-renewer: {<<: *worker, command: [lease-renewer]}
  pod-simulator: {<<: *worker, command: [pod-simulator]}
  pps-reconciler:
    <<: *worker
    command: [pps-reconciler]
    env_file: deploy/compose/${KUBEBUS_KUBECONFIG:+own-}cluster.env
    volumes: ["webhook:/webhook:ro"]
  console:
    <<: *worker
    command: [console, --addr, "0.0.0.0:8090", --trace-url, "http://localhost:16686"]
    ports: ["127.0.0.1:8090:8090"]

  nats:
    image: ${NATS_IMAGE:-nats:2.15.1-alpine}
    command: [--config, /etc/nats/kubebus.conf]
    volumes: ["./deploy/compose/nats.conf:/etc/nats/kubebus.conf:ro"]
    healthcheck: {test: [CMD, wget, -qO-, "http://127.0.0.1:8222/healthz"], interval: 5s}
    restart: unless-stopped
    ports: ["127.0.0.1:4222:4222"]

  jaeger:
    image: ${JAEGER_IMAGE:-jaegertracing/all-in-one:1.75.0}
    environment:
      COLLECTOR_OTLP_HTTP_HOST_PORT: 0.0.0.0:4318
      MEMORY_MAX_TRACES: 50000
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    volumes:
      - ./deploy/compose/grafana-datasources.yml:/etc/grafana/provisioning/datasources/kubebus.yml:ro
      - ./deploy/compose/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/kubebus.yml:ro
      - ./deploy/grafana:/etc/grafana/kubebus:ro
    ports: ["127.0.0.1:3000:3000"]
