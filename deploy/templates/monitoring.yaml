{{- $monitoring := .Values.monitoring }}
{{- $labels := include "kubebus.labels" (list . "monitoring") | fromJson }}
{{- $metadata := dict "name" "kubebus" "namespace" .Release.Namespace "labels" (merge (dict) $labels $monitoring.labels) }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: kubebus}}
  podMetricsEndpoints: [{port: metrics}]
{{- end }}
{{- if $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec: {{- .Files.Get "prometheus/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kubebus-dashboards
  namespace: {{ quote .Release.Namespace }}
  labels: {{ set $labels "grafana_dashboard" "1" | toJson }}
data:
  {{- range $path, $json := .Files.Glob "grafana/*.json" }}
  kubebus-{{ base $path }}: {{ toString $json | toJson }}
  {{- end }}
{{- end }}
