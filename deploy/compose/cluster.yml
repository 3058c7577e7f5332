# A local control plane, with the CRDs and webhooks that the workers use.
services:
  cluster:
    image: ${CONTROL_PLANE_IMAGE:-kubebus-control-plane:1.34.3}
    pull_policy: ${KUBEBUS_PULL_POLICY:-never}
    build: .
    entrypoint: [bash, /etc/kubebus/control-plane]
    environment: {KUBECONFIG: /cluster/kubeconfig}
    volumes:
      - ./control-plane:/etc/kubebus/control-plane:ro
      - ../../services/pps-reconciler/webhooks.yaml:/etc/kubebus/webhooks.yaml:ro
      - kubeconfig:/cluster
      - webhook:/webhook
      - state:/state
    tmpfs: [/run]
    healthcheck: {test: [CMD, test, -e, /run/ready], interval: 2s, start_period: 5m}
    restart: unless-stopped
    ports: ["127.0.0.1:6443:6443"]

  crds:
    image: ${KUBEBUS_IMAGE:-kubebus:0.1.0}
    pull_policy: ${KUBEBUS_PULL_POLICY:-never}
    command: [crds, --install]
    environment: {KUBECONFIG: /cluster/kubeconfig}
    volumes: ["kubeconfig:/cluster:ro"]
    depends_on:
      cluster: {condition: service_healthy}

volumes:
  kubeconfig:
  webhook:
  state:
