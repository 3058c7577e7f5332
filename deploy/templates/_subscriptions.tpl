{{/* The settings of a subscription's Deployment, as JSON. Takes (list root name values). */}}
{{- define "kubebus.subscriber" -}}
{{- $root := first . }}{{ $given := last . }}{{ $feed := $given.feed }}
{{- $kind := print $feed.kind "." ($feed.version | default (empty $feed.group | ternary "v1" "")) "." ($feed.group | default "") | replace ".." "." }}
{{- $args := list "subscribe" (index . 1) $kind }}
{{- with $feed.namespace }}{{ $args = append $args (print "--namespace=" .) }}{{ end }}
{{- $labels := list }}
{{- range $key, $value := $feed.labels }}{{ $labels = append $labels (print $key "=" $value) }}{{ end }}
{{- with $labels }}{{ $args = append $args (print "--selector=" (join "," .)) }}{{ end }}
{{- range $given.fields }}{{ $args = append $args (print "--field=" .) }}{{ end }}
{{- with $given.retain }}{{ $args = append $args (print "--retain=" .) }}{{ end }}
{{- with $given.maxMib }}{{ $args = append $args (printf "--max-mib=%d" (int .)) }}{{ end }}

{{- $own := omit $given "enabled" "feed" "fields" "retain" "maxMib" "reader" "webhook" }}
{{- /* Replicas with different definitions refuse one another, and the feed's history covers the pause. */}}
{{- $fixed := dict "args" $args "recreate" true }}
{{- $settings := include "kubebus.settings" (list $root.Values.defaults $own $fixed) | fromJson }}
{{- $_ := set $settings "autoscaling" (dict "enabled" false) }}
{{- with $webhook := $given.webhook }}
  {{- $_ := set $settings.env "KUBEBUS_SUBSCRIBE_WEBHOOK" (.url | default (dict "valueFrom" (dict "secretKeyRef" .urlFrom))) }}
  {{- $url := .url | default "https://" }}
  {{- $port := .port | default (regexFind ":[0-9]+$" (urlParse $url).host | trimPrefix ":") | default (hasPrefix "https" $url | ternary 443 80) }}
  {{- $_ := set $settings "egress" (append ($settings.egress | default list) (dict "ports" (list (dict "port" (int $port))))) }}
  {{- $sources := list }}
  {{- range $file := list "headers" "ca" }}
    {{- with get $webhook (print $file "From") }}
      {{- $sources = append $sources (dict "secret" (dict "name" .name "items" (list (dict "key" .key "path" $file)))) }}
      {{- $_ := set $settings.env (printf "KUBEBUS_SUBSCRIBE_WEBHOOK_%s_FILE" (upper $file)) (print "/etc/kubebus/receiver/" $file) }}
    {{- end }}
  {{- end }}
  {{- with $sources }}
    {{- $_ := set $settings "volumes" (append ($settings.volumes | default list) (dict "name" "kubebus-receiver" "projected" (dict "defaultMode" 288 "sources" .))) }}
    {{- $_ := set $settings "volumeMounts" (append ($settings.volumeMounts | default list) (dict "name" "kubebus-receiver" "mountPath" "/etc/kubebus/receiver" "readOnly" true)) }}
  {{- end }}
{{- end }}
{{- toJson $settings }}
{{- end }}
