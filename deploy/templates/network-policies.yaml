{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $nats := printf "{podSelector: {matchLabels: %s}}" (include "kubebus.selector" "nats") }}
{{- $dns := "{ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]}" }}
{{- range $name, $identity := include "kubebus.identities" . | fromJson }}
{{- if or $identity.deployment (and (eq $name "manifests") $.Values.manifests.enabled) }}
{{- $webhook := and (eq $name "pps-reconciler") (include "kubebus.webhooks" $) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{ include "kubebus.metadata" (list $ $name (print "kubebus-" $name)) }}
spec:
  podSelector: {matchLabels: {{ include "kubebus.selector" $name }}}
  policyTypes: [Ingress, Egress]
  {{- if or $policy.metricsFrom $webhook }}
  ingress:
    {{- with $policy.metricsFrom }}
    - {from: {{ toJson . }}, ports: [{port: 8080}]}
    {{- end }}
    {{- if $webhook }}
    # No selector can name the API server.
    - {ports: [{port: 9443}]}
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
