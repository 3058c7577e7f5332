global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: kubebus
    # A service's name has an address for each of its replicas.
    dns_sd_configs:
      - names: [watcher, writer, cluster-aggregator, hash-checker, leader-pool, lease-renewer, pod-simulator, pps-reconciler]
        type: A
        port: 8080
        refresh_interval: 5s
    relabel_configs:
      # The alerts and dashboards group by this label.
      - {target_label: namespace, replacement: compose}
