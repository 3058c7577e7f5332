{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $nats := printf "{podSelector: {matchLabels: %s}}" (include "kubebus.selector" "nats") }}
{{- $dns := list }}
{{- range $policy.dnsPorts | default (list 53 (empty (include "kubebus.openShift" .) | ternary 53 5353) | uniq) }}
  {{- $dns = concat $dns (list (dict "port" . "protocol" "UDP") (dict "port" . "protocol" "TCP")) }}
{{- end }}
{{- $dns = dict "ports" $dns | toJson }}
{{- range $name, $identity := include "kubebus.identities" . | fromJson }}
{{- if or $identity.deployment (and (eq $name "manifests") $.Values.manifests.enabled) }}
{{- $webhooks := $identity.webhooks }}
{{- $ingress := dig "deployment" "ingress" list $identity }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{ include "kubebus.metadata" (list $ $name (print "kubebus-" $name)) }}
spec:
  podSelector: {matchLabels: {{ include "kubebus.selector" $name }}}
  policyTypes: [Ingress, Egress]
  {{- if or $policy.metricsFrom $webhooks $ingress }}
  ingress:
    {{- with $policy.metricsFrom }}
    - {from: {{ toJson . }}, ports: [{port: 8080}]}
    {{- end }}
    {{- with $webhooks }}
    # No selector can name the API server. The name covers the pods that an upgrade of the port has yet to replace.
    - {ports: [{port: {{ .port }}}, {port: webhook}]}
    {{- end }}
    {{- range $ingress }}
    - {{ toJson . }}
    {{- end }}
  {{- end }}
  egress:
    - {{ $dns }}
    {{- if $.Values.nats.url }}
    {{- range $policy.natsPorts }}
    - {ports: [{port: {{ . }}}]}
    {{- end }}
    {{- else }}
    - {to: [{{ $nats }}], ports: [{port: 4222}]}
    {{- end }}
    {{- if has $name (list "watcher" "writer") }}
    {{- range $policy.apiServerPorts }}
    - {ports: [{port: {{ . }}}]}
    {{- end }}
    {{- end }}
    {{- range concat $policy.egress (dig "deployment" "egress" list $identity) }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
{{- if not .Values.nats.url }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{ include "kubebus.metadata" (list . "nats" "kubebus-nats") }}
spec:
  podSelector: {matchLabels: {{ include "kubebus.selector" "nats" }}}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: {{ append $policy.natsFrom (dict "podSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "kubebus"))) | toJson }}
      ports: [{port: 4222}]
    - {from: [{{ $nats }}], ports: [{port: 6222}]}
  egress:
    - {{ $dns }}
    - {to: [{{ $nats }}], ports: [{port: 6222}]}
{{- end }}
{{- end }}
