{{- $namespace := .Release.Namespace }}
# The account of every pod that needs no Kubernetes API. Nothing is bound to it.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{ include "kubebus.metadata" (list . "common" "kubebus") }}
automountServiceAccountToken: false
{{- range $name, $identity := include "kubebus.identities" . | fromJson }}
{{- if $identity.rules }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{ include "kubebus.metadata" (list $ $name (print "kubebus-" $name)) }}
automountServiceAccountToken: false
{{- $scopes := dict }}
{{- range $identity.rules }}
  {{- $rule := omit . "namespace" }}
  {{- if contains "*" (toJson $rule) }}
    {{- fail (printf "%s would get a wildcard; name each group, resource and verb: %s" $name (toJson $rule)) }}
  {{- end }}
  {{- if and (has "" .apiGroups) (has "secrets" .resources) (not $.Values.allowSecrets) }}
    {{- fail (printf "%s would get access to Secrets; set allowSecrets if that is meant" $name) }}
  {{- end }}
  {{- $scope := .namespace | default "" }}
  {{- $_ := set $scopes $scope (append (get $scopes $scope | default list) $rule | uniq) }}
{{- end }}
{{- range $scope, $rules := $scopes }}
{{- $kind := empty $scope | ternary "ClusterRole" "Role" }}
{{- $role := printf "kubebus:%s:%s" $namespace $name }}
{{- $metadata := dict "name" $role "labels" (include "kubebus.labels" (list $ $name) | fromJson) }}
{{- with $scope }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  {{- range $rules }}
  - {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $role }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ quote $namespace }}, name: kubebus-{{ $name }}}
{{- end }}
{{- end }}
{{- end }}
