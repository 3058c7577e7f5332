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

{{/* Not empty on OpenShift, which gives each namespace its own user ids. */}}
{{- define "kubebus.openShift" -}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}true{{ end }}
{{- end }}

{{/* The metadata of a component's pods, as JSON. Takes (list root name settings). */}}
{{- define "kubebus.podMetadata" -}}
{{- $labels := include "kubebus.labels" (slice . 0 2) | fromJson }}
{{- range $key, $value := (last .).podLabels }}
  {{- if hasKey $labels $key }}{{ fail (printf "podLabels: the chart sets %s itself; leave it out" $key) }}{{ end }}
  {{- $_ := set $labels $key $value }}
{{- end }}
{{- $metadata := dict "labels" $labels }}
{{- with (last .).podAnnotations }}{{ $_ := set $metadata "annotations" . }}{{ end }}
{{- toJson $metadata }}
{{- end }}

{{/*
The given affinity, narrowed to real nodes, as JSON. A kubelet sets the first label, and lease-renewer the second.
*/}}
{{- define "kubebus.affinity" -}}
{{- $real := list (dict "key" "kubernetes.io/os" "operator" "In" "values" (list "linux")) (dict "key" "kubebus.io/simulated" "operator" "DoesNotExist") }}
{{- $affinity := deepCopy (. | default dict) }}
{{- $nodes := $affinity.nodeAffinity | default dict }}
{{- /* A node must match any one term, so each term gets the condition. */}}
{{- $terms := ($nodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) }}
{{- range $terms }}{{ $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $real) }}{{ end }}
{{- set $affinity "nodeAffinity" (set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms)) | toJson }}
{{- end }}

{{/* What every pod's spec has. Takes (list root settings user). */}}
{{- define "kubebus.pod" -}}
{{- $settings := index . 1 }}{{ $user := index . 2 }}
{{- $given := $settings.podSecurityContext | default dict }}
{{- $isRoot := eq (dig "runAsUser" $user $given | toJson) "0" }}
{{- $security := dict "runAsNonRoot" (not $isRoot) "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- if or (eq $user 0) (not (include "kubebus.openShift" (first .))) }}
  {{- $security = merge (dict "runAsUser" $user "runAsGroup" 65532 "fsGroup" 65532) $security }}
{{- end }}
{{- /* The variables of Services would begin with KUBEBUS_, as those of flags do. */ -}}
enableServiceLinks: false
securityContext: {{ mergeOverwrite $security $given | toJson }}
affinity: {{ include "kubebus.affinity" $settings.affinity }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- include "kubebus.given" (pick $settings "nodeSelector" "tolerations" "priorityClassName" "hostAliases" "dnsConfig" "dnsPolicy" "runtimeClassName" "schedulerName" "terminationGracePeriodSeconds") }}
{{- end }}

{{/* A line for each setting that is not empty. Takes a dict. */}}
{{- define "kubebus.given" -}}
{{- range $key, $value := . }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* A container's security context, as JSON. Takes its settings. */}}
{{- define "kubebus.containerSecurity" -}}
{{- $strict := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
{{- mergeOverwrite $strict (.securityContext | default dict) | toJson }}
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
{{- $env := dict "KUBEBUS_CLUSTER" $root.Values.cluster "KUBEBUS_HTTP_ADDR" "[::]:8080" }}
{{- $_ := set $env "KUBEBUS_NATS_URL" ($nats.url | default (printf "tls://kubebus-nats.%s.svc:4222" $root.Release.Namespace)) }}
{{- $_ := set $env (printf "KUBEBUS_NATS_%s_FILE" (upper $method)) (print "/etc/kubebus/nats/" $method) }}
{{- if eq $method "password" }}{{ $_ := set $env "KUBEBUS_NATS_USER" (print $root.Values.cluster "." (index . 1)) }}{{ end }}
{{- if include "kubebus.caSecret" $root }}{{ $_ := set $env "KUBEBUS_NATS_CA_FILE" "/etc/kubebus/nats/ca.crt" }}{{ end }}
{{- with $nats.domain }}{{ $_ := set $env "KUBEBUS_NATS_DOMAIN" . }}{{ end }}
{{- include "kubebus.variables" (mergeOverwrite $env (last .)) }}
{{- end }}

{{/* A container's `env`. Takes a dict. */}}
{{- define "kubebus.variables" -}}
{{- range $name, $value := . }}
{{- if kindIs "map" $value }}
- {name: {{ $name }}, valueFrom: {{ toJson $value.valueFrom }}}
{{- else }}
{{- /* Helm reads numbers as floats, which toString would print as 1e+06. */}}
- {name: {{ $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
{{- end }}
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

{{/* The namespace selector's term for namespaces whose objects never wait for a webhook, as JSON. */}}
{{- define "kubebus.skippedNamespaces" -}}
{{- $skipped := concat (list "kube-system" .Release.Namespace) .Values.webhooks.skipNamespaces | uniq }}
{{- dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" $skipped | toJson }}
{{- end }}
