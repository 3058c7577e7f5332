{{/* The NATS permissions of one identity, as JSON. Takes (list values name identity). */}}
{{- define "kubebus.permissions" -}}
{{- $cluster := (first .).cluster }}{{ $name := index . 1 }}{{ $identity := index . 2 }}{{ $role := $identity.role }}
{{- $bus := print "kubebus." $cluster "." }}
{{- $bucket := print "kubebus_" $cluster "_" }}
{{- $subscribe := list (print $bus "inbox." $name ".>") }}
{{- $publish := list "$JS.API.INFO" }}
{{- /* The streams that it may read. */}}
{{- $streams := list }}

{{- if or (has $role (list "worker" "subscriber" "publisher" "watcher" "writer")) (and (eq $role "candidate") $identity.rules) }}
  {{- $publish = append $publish (print "$KV." $bucket $name ".>") }}
  {{- if has $role (list "worker" "subscriber" "candidate") }}{{ $streams = append $streams (print "KV_" $bucket $name) }}{{ end }}
  {{- if not (has $role (list "watcher" "writer")) }}{{ $publish = append $publish (print $bus "enrol." $name) }}{{ end }}
{{- end }}
{{- if and (has $role (list "worker" "candidate")) $identity.rules }}
  {{- $publish = append $publish (print $bus "write." $name) }}
{{- end }}
{{- if eq $role "worker" }}{{ $publish = append $publish (print $bus "recorded." $name ".*") }}{{ end }}
{{- range $identity.feeds }}
  {{- $id := include "kubebus.feedId" . }}
  {{- $publish = append $publish (print $bus "want." $name "." $id) }}
  {{- $streams = append $streams (print $bucket "feed_" $id) }}
{{- end }}

{{- if eq $name "hash-checker" }}
  {{- $streams = append $streams (print "KV_" $bucket "manifests") }}
  {{- $subscribe = append $subscribe (print $bus "survey.*.hash-checker") }}
  {{- $publish = append $publish (print $bus "inbox.check.>") }}
{{- else if eq $role "subscriber" }}
  {{- $log := print $bucket "events_" $name }}
  {{- $streams = concat $streams (list $log (print $bucket "checkpoint_" $name) (print $bucket "history_" (include "kubebus.feedId" (first $identity.feeds)))) }}
  {{- $publish = append $publish (print "$JS.API.CONSUMER.LIST." $log) }}
  {{- range list "events.%s.>" "checkpoint.%s.>" "ask.%s.watcher.kind" "ask.%s.writer.subscribe" }}
    {{- $publish = append $publish (print $bus (printf . $name)) }}
  {{- end }}
{{- else if eq $role "reader" }}
  {{- $log := print $bucket "events_" $identity.subscription }}
  {{- range list "API.STREAM.INFO.%s" "API.CONSUMER.CREATE.%s" "API.CONSUMER.CREATE.%s.>" "API.CONSUMER.DURABLE.CREATE.%s.*" "API.CONSUMER.INFO.%s.*" "API.CONSUMER.DELETE.%s.*" "API.CONSUMER.MSG.NEXT.%s.*" "ACK.%s.>" "ACK.*.*.%s.>" "FC.%s.>" "FC.*.*.%s.>" }}
    {{- $publish = append $publish (print "$JS." (printf . $log)) }}
  {{- end }}
{{- else if eq $role "candidate" }}
  {{- $streams = append $streams (print "KV_" $bucket "leader-pool") }}
  {{- $publish = append $publish (print "$KV." $bucket "leader-pool.pools.member." $identity.pool ".*") }}
{{- else if eq $role "operator" }}
  {{- /* `kubebus manifests check` has the identity `check`, and shares this user. */}}
  {{- $streams = list "*" }}
  {{- $subscribe = concat $subscribe (list (print $bus "inbox.check.>") (print $bus "recorded.*.*")) }}
  {{- $publish = concat $publish (list "$JS.API.STREAM.LIST" "$JS.API.CONSUMER.LIST.*") }}
  {{- range list "want.operator.*" "ask.operator.>" "hold.operator" "inbox.*.record" "inbox.*.keys" "inbox.*.retry" "survey.check.hash-checker" }}
    {{- $publish = append $publish (print $bus .) }}
  {{- end }}
{{- else if eq $role "console" }}
  {{- /* It has the operator's identity, and only those of the operator's rights that change nothing. */}}
  {{- $streams = list "*" }}
  {{- $subscribe = list (print $bus "inbox.operator.>") (print $bus "recorded.*.*") }}
  {{- $publish = concat $publish (list "$JS.API.STREAM.LIST" "$JS.API.CONSUMER.LIST.*") }}
  {{- range list "ask.operator.watcher.kind" "ask.operator.*.checkup" "ask.operator.writer.grants" "inbox.*.keys" }}
    {{- $publish = append $publish (print $bus .) }}
  {{- end }}
{{- else if has $role (list "watcher" "writer") }}
  {{- /* A stream's name is one token, so no prefix can be granted: the account bounds these wildcards. */}}
  {{- $streams = list "*" }}
  {{- $subscribe = append $subscribe (print $bus "ask.*." $role ".*") }}
  {{- $publish = concat $publish (list "$JS.API.STREAM.LIST" "$JS.API.STREAM.CREATE.*" (print "$KV.kubebus_" $cluster ".>") (print $bus "inbox.>")) }}
  {{- if eq $role "watcher" }}
    {{- $subscribe = append $subscribe (print $bus "want.*.*") }}
    {{- $publish = concat $publish (list (print $bus "obj.>") (print $bus "history.>") "$JS.API.STREAM.DELETE.*") }}
  {{- else }}
    {{- range list "write.*" "enrol.*" "hold.operator" "notes.writer" }}{{ $subscribe = append $subscribe (print $bus .) }}{{ end }}
    {{- $publish = concat $publish (list (print $bus "audit.>") (print $bus "notes.writer")) }}
    {{- range $subscription, $_ := (first $).subscriptions }}
      {{- range list "events_" "checkpoint_" }}{{ $publish = append $publish (print "$JS.API.STREAM.UPDATE." $bucket . $subscription) }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $streams }}
  {{- $publish = concat $publish (list (print "$JS.API.CONSUMER.CREATE." . ".*") (print "$JS.API.STREAM.INFO." .) (print "$JS.API.STREAM.MSG.GET." .) "$JS.FC.>") }}
{{- end }}
{{- /* A leaf node checks the subject with the domain in it, and a server of that domain the one without. */}}
{{- with $domain := (first .).nats.domain }}
  {{- range $publish }}
    {{- if regexMatch "^[$](JS.API|KV)[.]" . }}{{ $publish = append $publish (print "$JS." $domain ".API." (trimPrefix "$JS.API." .)) }}{{ end }}
  {{- end }}
{{- end }}
{{- dict "publish" (uniq $publish | sortAlpha) "subscribe" (sortAlpha $subscribe) | toJson }}
{{- end }}

{{/* The variable from which a NATS server reads a password. Takes (list cluster name). */}}
{{- define "kubebus.passwordVariable" -}}
KUBEBUS_{{ join "__" . | upper | replace "-" "_" }}
{{- end }}

{{/*
This cluster's account, to include in the `accounts` block of a NATS server's configuration.
Takes (list root passwords). A password that is not given is read from a variable.
*/}}
{{- define "kubebus.account" -}}
{{- $root := first . }}{{ $passwords := last . }}
{{- $cluster := $root.Values.cluster }}
{{- $auth := $root.Values.nats.auth -}}
"kubebus-{{ $cluster }}": {
  jetstream: enabled
  users: [
    {{- range $name, $identity := include "kubebus.identities" $root | fromJson }}
    {
      {{- if eq $auth.method "nkey" }}
      nkey: {{ get $auth.publicKeys $name | required (printf "nats.auth.publicKeys.%s is missing" $name) | quote }}
      {{- else }}
      user: "{{ $cluster }}.{{ $name }}"
      password: {{ with get $passwords $name }}{{ quote . }}{{ else }}${{ include "kubebus.passwordVariable" (list $cluster $name) }}{{ end }}
      {{- end }}
      permissions: {
        {{- range $verb, $subjects := include "kubebus.permissions" (list $root.Values $name $identity) | fromJson }}
        {{ $verb }}: [
          {{- range $subjects }}
          {{ quote . }}
          {{- end }}
        ]
        {{- end }}
      }
    }
    {{- end }}
  ]
}
{{- end }}
