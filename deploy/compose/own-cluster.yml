# A cluster of your own. Nothing is installed in it.
services:
  cluster:
    image: ${NATS_IMAGE:-nats:2.15.1-alpine}
    # Copies the kubeconfig, which only its owner may read, to where the watcher and the writer can.
    entrypoint:
      - sh
      - -ec
      - cp /kubeconfig /cluster; chown 65532 /cluster/kubeconfig; touch /run/ready; exec sleep 2147483647
    volumes:
      - {type: bind, source: "${KUBEBUS_KUBECONFIG}", target: /kubeconfig, read_only: true, bind: {create_host_path: false}}
      - kubeconfig:/cluster
    tmpfs: [/run]
    healthcheck: {test: [CMD, test, -e, /run/ready], interval: 2s, start_period: 1m}
    stop_signal: SIGKILL

volumes:
  kubeconfig:
  webhook:
