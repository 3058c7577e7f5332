{{- $nats := .Values.nats }}
{{- $identities := include "kubebus.identities" . | fromJson }}
{{- if contains "@" $nats.url }}{{ fail "nats.url must hold no credentials, as it is not kept secret; see nats.auth" }}{{ end }}
{{- if and $nats.url $nats.tls.enabled (not $nats.tls.caSecret) }}
{{- range splitList "," $nats.url }}
{{- if not (regexMatch "^(tls|wss)://" (trim .)) }}{{ fail "nats.url must begin with tls:// or wss://, unless nats.tls.enabled is false" }}{{ end }}
{{- end }}
{{- end }}
{{- $permissions := dict }}
{{- range $name, $identity := $identities }}
{{- $_ := set $permissions $name (include "kubebus.permissions" (list $.Values $name $identity) | fromJson) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{ include "kubebus.metadata" (list . "nats" "kubebus-nats-account") }}
data:
  {{- if eq $nats.auth.method "creds" }}
  permissions.yaml: |
    {{- toYaml $permissions | nindent 4 }}
  {{- else }}
  account.conf: |
    {{- include "kubebus.account" (list . dict) | nindent 4 }}
  {{- end }}
{{- if and (eq $nats.auth.method "password") $nats.auth.generate }}
{{- $passwords := dict }}
{{- range $name, $_ := $identities }}
{{- $secret := print "kubebus-user-" $name }}
{{- /* NATS parses a variable's value, and would take a leading digit for a number. */}}
{{- $password := lookup "v1" "Secret" $.Release.Namespace $secret | dig "data" "password" (print "k" (randAlphaNum 39) | b64enc) }}
{{- $_ := set $passwords $name (b64dec $password | trim) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{ include "kubebus.metadata" (list $ $name $secret) }}
data:
  password: {{ $password }}
{{- end }}
{{- if not $nats.url }}
---
# One Secret with every password, so that a new user changes nothing in the servers' pods.
apiVersion: v1
kind: Secret
metadata:
  {{ include "kubebus.metadata" (list . "nats" "kubebus-nats-users") }}
data:
  account.conf: {{ include "kubebus.account" (list . $passwords) | b64enc }}
{{- end }}
{{- end }}
