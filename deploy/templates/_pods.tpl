{{/* The labels that select one component's pods. Takes its name. */}}
{{- define "kubebus.selector" -}}
{app.kubernetes.io/name: kubebus, app.kubernetes.io/component: {{ quote . }}}
{{- end }}

{{/* All labels of one component. Takes (list root name). */}}
{{- define "kubebus.labels" -}}
{{- $root := first . }}
{{- $release := dict "app.kubernetes.io/instance" $root.Release.Name "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- merge (include "kubebus.selector" (last .) | fromYaml) $release | toJson }}
{{- end }}

{{/* The metadata of an object in the release's namespace. Takes (list root component name). */}}
{{- define "kubebus.metadata" -}}
name: {{ index . 2 }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{ include "kubebus.labels" (slice . 0 2) }}
{{- end }}

{{- define "kubebus.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* What every pod's spec has. Takes (list root settings user). */}}
{{- define "kubebus.pod" -}}
{{- $user := index . 2 -}}
{{- /* The variables of Services would begin with KUBEBUS_, as those of flags do. */ -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: {{ ne $user 0 }}
  runAsUser: {{ $user }}
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick (index . 1) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kubebus.containerSecurity" -}}
{allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}

{{/* Takes the component's name. */}}
{{- define "kubebus.spread" -}}
{{- range $key := list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
- {topologyKey: {{ $key }}, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {{ include "kubebus.selector" $ }}}}
{{- end }}
{{- end }}

{{/* Takes (list root name). */}}
{{- define "kubebus.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{ include "kubebus.metadata" (append . (print "kubebus-" (last .))) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {matchLabels: {{ include "kubebus.selector" (last .) }}}
{{- end }}

{{/* The Secret with the authority that clients of NATS trust, if there is one. */}}
{{- define "kubebus.caSecret" -}}
{{- with .Values.nats }}
{{- if .tls.enabled }}{{ .tls.caSecret | default (empty .url | ternary "kubebus-nats-ca" "") }}{{ end }}
{{- end }}
{{- end }}

{{/* The variables of a process on the bus. Credentials are files. Takes (list root identity more). */}}
{{- define "kubebus.env" -}}
{{- $root := first . }}{{ $nats := $root.Values.nats }}{{ $method := $nats.auth.method }}
{{- $env := dict "KUBEBUS_CLUSTER" $root.Values.cluster "KUBEBUS_HTTP_ADDR" "0.0.0.0:8080" }}
{{- $_ := set $env "KUBEBUS_NATS_URL" ($nats.url | default (printf "tls://kubebus-nats.%s.svc:4222" $root.Release.Namespace)) }}
{{- $_ := set $env (printf "KUBEBUS_NATS_%s_FILE" (upper $method)) (print "/etc/kubebus/nats/" $method) }}
{{- if eq $method "password" }}{{ $_ := set $env "KUBEBUS_NATS_USER" (print $root.Values.cluster "." (index . 1)) }}{{ end }}
{{- if include "kubebus.caSecret" $root }}{{ $_ := set $env "KUBEBUS_NATS_CA_FILE" "/etc/kubebus/nats/ca.crt" }}{{ end }}
{{- range $name, $value := mergeOverwrite $env (last .) }}
{{- /* Helm reads numbers as floats, which toString would print as 1e+06. */}}
- {name: {{ $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
{{- end }}
{{- end }}

{{/* The volume that holds those files. Takes (list root identity). */}}
{{- define "kubebus.natsVolume" -}}
{{- $method := (first .).Values.nats.auth.method -}}
- name: nats
  projected:
    defaultMode: 288 # 0440
    sources:
      - secret: {name: kubebus-user-{{ last . }}, items: [{key: {{ $method }}, path: {{ $method }}}]}
      {{- with include "kubebus.caSecret" (first .) }}
      - secret: {name: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
      {{- end }}
{{- end }}

{{/*
The data of a TLS Secret, as JSON: what the cluster has, else a new certificate whose authority's key is dropped.
Takes (list root secret hosts).
*/}}
{{- define "kubebus.certificate" -}}
{{- $data := (lookup "v1" "Secret" (first .).Release.Namespace (index . 1)).data }}
{{- if not $data }}
  {{- $ca := genCAWithKey (print (index . 1) "-ca") 3650 (genPrivateKey "ecdsa") }}
  {{- $cert := genSignedCertWithKey (index . 1) nil (last .) 3650 $ca (genPrivateKey "ecdsa") }}
  {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) }}
{{- end }}
{{- toJson $data }}
{{- end }}

{{/* Not empty if pps-reconciler serves webhooks. */}}
{{- define "kubebus.webhooks" -}}
{{- if and .Values.webhooks.enabled (dig "pps-reconciler" "enabled" false .Values.workers) }}true{{ end }}
{{- end }}
