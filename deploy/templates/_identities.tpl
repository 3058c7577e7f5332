{{/*
Everyone who connects to the bus, as JSON by name. All permissions and Deployments are made from this.
  role        watcher, writer, worker, subscriber, reader, candidate, publisher, operator or console
  feeds       what it may read
  rules       its RBAC; if there are none, it has no ServiceAccount
  deployment  its settings, if the chart runs it
  webhooks    if it serves any: their port, the name of their certificate, and the mutating and validating ones
*/}}
{{- define "kubebus.identities" -}}
{{- $all := dict "operator" (dict "role" "operator") }}
{{- $taken := list "watcher" "writer" "manifests" "operator" "check" "crds" "nats" }}
{{- $builtIn := tpl (.Files.Get "grants.yaml") . | fromYaml }}
{{- with $builtIn.Error }}{{ fail (print "grants.yaml with these values is not YAML: " .) }}{{ end }}

{{- range $name, $given := .Values.workers }}
  {{- if or (has $name $taken) (hasPrefix "pool-" $name) }}
    {{- fail (printf "workers.%s: that name is taken; choose another" $name) }}
  {{- end }}
  {{- if and $given (dig "enabled" true $given) }}
    {{- $own := get $builtIn $name | default dict }}
    {{- if not (or $own $given.image $given.feeds $given.rules) }}
      {{- fail (printf "workers.%s is not built in, and has no image, feeds or rules" $name) }}
    {{- end }}
    {{- $rules := concat ($own.rules | default list) ($given.rules | default list) }}
    {{- if or $own.events $given.events }}
      {{- $rules = append $rules (dict "apiGroups" (list "") "resources" (list "events") "verbs" (list "create")) }}
    {{- end }}
    {{- $worker := dict "role" "worker" "rules" $rules "feeds" (concat ($own.feeds | default list) ($given.feeds | default list)) }}
    {{- $hooks := pick ($own | default $given) "mutatingWebhooks" "validatingWebhooks" }}
    {{- if and (or $given.mutatingWebhooks $given.validatingWebhooks) (or $own (not $given.image)) }}
      {{- fail (printf "workers.%s: only a worker of your own, with an image, can have webhooks" $name) }}
    {{- end }}
    {{- if and $given.sidecar (or $own (not $given.image)) }}
      {{- fail (printf "workers.%s: only a worker of your own, with an image, can have a sidecar" $name) }}
    {{- end }}
    {{- if or $own $given.image }}
      {{- $env := $own.env | default dict }}
      {{- /* Another program may not know `[::]`. */}}
      {{- if not (or $own (hasKey ($.Values.defaults.env | default dict) "KUBEBUS_HTTP_ADDR")) }}{{ $_ := set $env "KUBEBUS_HTTP_ADDR" "0.0.0.0:8080" }}{{ end }}
      {{- $deployment := include "kubebus.settings" (list $.Values.defaults (dict "env" $env "args" (empty $own | ternary list (list $name))) $given) | fromJson }}
      {{- if compact (values $hooks) }}
        {{- $files := dict "KUBEBUS_WEBHOOK_CERT" "/etc/kubebus/webhook/tls.crt" "KUBEBUS_WEBHOOK_KEY" "/etc/kubebus/webhook/tls.key" }}
        {{- $_ := merge $deployment.env $files (dict "KUBEBUS_WEBHOOK_ADDR" (printf "[::]:%d" (int ($.Values.webhooks.port | default 10250)))) }}
        {{- if not (kindIs "string" $deployment.env.KUBEBUS_WEBHOOK_ADDR) }}{{ fail (printf "workers.%s.env.KUBEBUS_WEBHOOK_ADDR must be written out, as in [::]:10250" $name) }}{{ end }}
        {{- $port := splitList ":" $deployment.env.KUBEBUS_WEBHOOK_ADDR | last | int }}
        {{- if eq $port 8080 }}{{ fail "8080 is the port of the metrics; choose another webhooks.port" }}{{ end }}
        {{- $certificate := empty $own | ternary (printf "kubebus-%s-webhook" $name) "kubebus-webhook" }}
        {{- $_ := set $worker "webhooks" (merge (dict "port" $port "certificate" $certificate "builtIn" (not (empty $own))) $hooks) }}
      {{- end }}
      {{- $_ := set $worker "deployment" $deployment }}
    {{- end }}
    {{- $_ := set $all $name $worker }}
  {{- end }}
{{- end }}

{{- range $name, $given := .Values.subscriptions }}
  {{- if dig "enabled" true $given }}
    {{- $own := dict $name (dict "role" "subscriber" "feeds" (list $given.feed) "deployment" (include "kubebus.subscriber" (list $ $name $given) | fromJson)) }}
    {{- if $given.reader }}{{ $_ := set $own (print $name "-reader") (dict "role" "reader" "subscription" $name) }}{{ end }}
    {{- range $identity, $_ := $own }}
      {{- if or (hasKey $all $identity) (hasKey $builtIn $identity) (has $identity $taken) (hasPrefix "pool-" $identity) }}
        {{- fail (printf "subscriptions.%s: the name %s is taken; choose another" $name $identity) }}
      {{- end }}
    {{- end }}
    {{- $_ := merge $all $own }}
  {{- end }}
{{- end }}

{{- range $name, $pool := .Values.pools }}
  {{- if not (hasKey $all "leader-pool") }}{{ fail "pools need workers.leader-pool.enabled" }}{{ end }}
  {{- $feeds := list }}
  {{- $rules := list }}
  {{- range ($pool | default dict).applies }}
    {{- $feeds = append $feeds (set (pick . "group" "kind" "resource") "labels" (dict "kubebus.io/pool" $name)) }}
    {{- $rules = append $rules (dict "apiGroups" (list (.group | default "")) "resources" (list .resource) "verbs" (list "get" "create" "patch" "delete") "namespace" .namespace) }}
  {{- end }}
  {{- $_ := set $all (print "pool-" $name) (dict "role" "candidate" "pool" $name "feeds" $feeds "rules" $rules) }}
{{- end }}

{{- $watched := list }}
{{- $accounts := list }}
{{- range $name, $identity := $all }}
  {{- if $identity.rules }}{{ $accounts = append $accounts (print "kubebus-" $name) }}{{ end }}
  {{- range $identity.feeds }}
    {{- $rule := dict "apiGroups" (list (.group | default "")) "resources" (list .resource) "verbs" (list "list" "watch") "namespace" .namespace }}
    {{- with .name }}{{ $_ := set $rule "resourceNames" (list .) }}{{ end }}
    {{- $watched = append $watched $rule }}
  {{- end }}
{{- end }}

{{- $namespace := .Release.Namespace }}
{{- $whoAmI := dict "apiGroups" (list "") "resources" (list "namespaces") "resourceNames" (list "kube-system") "verbs" (list "get") }}
{{- $doctor := dict "apiGroups" (list "admissionregistration.k8s.io") "resources" (list "mutatingwebhookconfigurations" "validatingwebhookconfigurations") "verbs" (list "list") }}
{{- $writes := list $whoAmI
  (dict "apiGroups" (list "") "resources" (list "events") "verbs" (list "create"))
  (dict "apiGroups" (list "") "resources" (list "configmaps") "verbs" (list "create") "namespace" $namespace)
  (dict "apiGroups" (list "") "resources" (list "configmaps") "resourceNames" (list "kubebus-holds") "verbs" (list "get" "patch") "namespace" $namespace) }}
{{- /* A rule with no names would cover every ServiceAccount. */}}
{{- with $accounts }}
  {{- $writes = append $writes (dict "apiGroups" (list "") "resources" (list "serviceaccounts") "resourceNames" . "verbs" (list "impersonate") "namespace" $namespace) }}
{{- end }}
{{- $kinds := dict "KUBEBUS_ALLOW_KINDS" (.Values.allowSecrets | ternary "*,Secret" "*") }}
{{- $envs := dict "watcher" $kinds "writer" (merge (dict "KUBEBUS_IMPERSONATE" "true" "KUBEBUS_IMPERSONATE_NAMESPACE" $namespace "KUBEBUS_HOLDS_NAMESPACE" $namespace) $kinds) }}
{{- range $name, $rules := dict "watcher" (concat (list $whoAmI $doctor) $watched) "writer" $writes }}
  {{- $deployment := include "kubebus.settings" (list $.Values.defaults (dict "args" (list $name) "env" (get $envs $name)) (index $.Values $name)) | fromJson }}
  {{- $_ := set $all $name (dict "role" $name "rules" $rules "deployment" $deployment) }}
{{- end }}

{{- if (.Values.console).enabled }}
  {{- if hasKey $all "console" }}{{ fail "console.enabled needs the name console, which a worker or a subscription has" }}{{ end }}
  {{- $deployment := include "kubebus.settings" (list $.Values.defaults (dict "args" (list "console")) .Values.console) | fromJson }}
  {{- $_ := set $all "console" (dict "role" "console" "deployment" $deployment) }}
{{- end }}

{{- if hasKey $all "hash-checker" }}
  {{- $_ := set $all "manifests" (dict "role" "publisher") }}
{{- else if .Values.manifests.enabled }}
  {{- fail "manifests.enabled needs workers.hash-checker.enabled" }}
{{- end }}
{{- toJson $all }}
{{- end }}

{{/* Lays each of a list of settings over those before it, as JSON. Maps merge, but a variable is replaced whole. */}}
{{- define "kubebus.settings" -}}
{{- $settings := dict }}{{ $env := dict }}
{{- range compact . }}
  {{- $settings = mergeOverwrite $settings (omit . "env" | deepCopy) }}
  {{- range $name, $value := .env }}{{ $_ := set $env $name $value }}{{ end }}
{{- end }}
{{- set $settings "env" $env | toJson }}
{{- end }}

{{/* A feed's id, as Feed::id in shared/protocol computes it. */}}
{{- define "kubebus.feedId" -}}
{{- $id := list .kind .group | compact | join "." | replace "." "_" }}
{{- if and .version (or .group (ne .version "v1")) }}{{ $id = print $id "=" .version }}{{ end }}
{{- $labels := list }}
{{- range $key, $value := .labels }}{{ $labels = append $labels (print $key "=" $value) }}{{ end }}
{{- $fields := .fields | default "" }}
{{- with .name }}{{ $fields = print "metadata.name=" (replace "\\" "\\\\" . | replace "," "\\," | replace "=" "\\=") }}{{ end }}
{{- $narrowing := list (.namespace | default "") (join "," $labels) $fields (empty .metadataOnly | ternary "" "metadata") }}
{{- if compact $narrowing }}{{ $id = print $id "=" (join "\n" $narrowing | sha256sum | trunc 12) }}{{ end }}
{{- if gt (len $id) 160 }}{{ $id = print (trunc 120 $id) "==" (sha256sum $id | trunc 32) }}{{ end }}
{{- .id | default $id }}
{{- end }}
