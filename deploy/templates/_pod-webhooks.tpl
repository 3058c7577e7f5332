{{/*
pps-reconciler's entries for pods, as JSON. Takes (list root entries), where the last entry fails open.
A namespace may have a PersistentPodState and no label yet, as in an upgrade from release 1. Such namespaces are taken
out of that entry, and listed in one that fails closed.
*/}}
{{- define "kubebus.podWebhooks" -}}
{{- $entries := last . }}
{{- $unlabelled := list }}
{{- if (first .).Capabilities.APIVersions.Has "apps.kruise.io/v1alpha1/PersistentPodState" }}
  {{- $hasState := dict }}
  {{- range (lookup "apps.kruise.io/v1alpha1" "PersistentPodState" "" "").items }}{{ $_ := set $hasState .metadata.namespace true }}{{ end }}
  {{- range (lookup "v1" "Namespace" "" "").items }}
    {{- if and (hasKey $hasState .metadata.name) (not (hasKey .metadata.labels "kubebus.io/persistent-pod-states")) }}
      {{- $unlabelled = append $unlabelled .metadata.name }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if $unlabelled }}
  {{- $open := last $entries }}
  {{- $listed := set (omit $open "failurePolicy" | deepCopy) "name" "listed-pods.pps.kubebus.io" }}
  {{- range $operator, $entry := dict "NotIn" $open "In" $listed }}
    {{- $term := dict "key" "kubernetes.io/metadata.name" "operator" $operator "values" $unlabelled }}
    {{- $_ := set $entry.namespaceSelector "matchExpressions" (append $entry.namespaceSelector.matchExpressions $term) }}
  {{- end }}
  {{- $entries = append $entries $listed }}
{{- end }}
{{- toJson $entries }}
{{- end }}
