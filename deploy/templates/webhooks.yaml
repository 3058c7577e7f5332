{{- $namespace := .Release.Namespace }}
{{- $settings := .Values.webhooks }}
{{- range $name, $identity := include "kubebus.identities" . | fromJson }}
{{- with $webhooks := $identity.webhooks }}
{{- $service := print "kubebus-" $name }}
{{- $host := printf "%s.%s.svc" $service $namespace }}
{{- $secret := print .certificate "-tls" }}
{{- $metadata := dict "name" (printf "%s.%s.kubebus.io" $name $namespace) "labels" (include "kubebus.labels" (list $ $name) | fromJson) }}
{{- $trust := dict }}
---
apiVersion: v1
kind: Service
metadata:
  {{ include "kubebus.metadata" (list $ $name $service) }}
spec:
  selector: {{ include "kubebus.selector" $name }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
{{- if $settings.certManager.enabled }}
{{- $_ := set $metadata "annotations" (dict "cert-manager.io/inject-ca-from" (print $namespace "/" .certificate)) }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{ include "kubebus.metadata" (list $ $name .certificate) }}
spec:
  secretName: {{ $secret }}
  dnsNames: [{{ $host }}]
  privateKey: {algorithm: ECDSA}
  {{- with $settings.certManager.issuerRef }}
  issuerRef: {{ toJson . }}
  {{- else }}
  issuerRef: {kind: Issuer, name: {{ .certificate }}}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{ include "kubebus.metadata" (list $ $name .certificate) }}
spec:
  selfSigned: {}
  {{- end }}
{{- else }}
{{- $data := include "kubebus.certificate" (list $ $secret (list $host)) | fromJson }}
{{- with get $data "ca.crt" }}{{ $trust = dict "caBundle" . }}{{ end }}
apiVersion: v1
kind: Secret
metadata:
  {{ include "kubebus.metadata" (list $ $name $secret) }}
type: kubernetes.io/tls
data: {{ toJson $data }}
{{- end }}
{{- range $kind, $hooks := dict "Mutating" .mutatingWebhooks "Validating" .validatingWebhooks }}
{{- if $hooks }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ $kind }}WebhookConfiguration
metadata: {{- toYaml $metadata | nindent 2 }}
webhooks:
  {{- if and $webhooks.builtIn (eq $kind "Mutating") }}{{ $hooks = include "kubebus.podWebhooks" (list $ $hooks) | fromJsonArray }}{{ end }}
  {{- range $hooks }}
  {{- $defaults := dict "admissionReviewVersions" (list "v1") "sideEffects" "None" "timeoutSeconds" 10 "failurePolicy" ($settings.failurePolicy | default "Fail") }}
  {{- $client := merge (dict "service" (dict "namespace" $namespace "name" $service "path" .path)) $trust }}
  {{- $hook := merge (dict "clientConfig" $client) (omit . "path") $defaults }}
  {{- if not $webhooks.builtIn }}
    {{- $terms := append (dig "namespaceSelector" "matchExpressions" list $hook) (include "kubebus.skippedNamespaces" $ | fromJson) }}
    {{- $hook = mergeOverwrite $hook (dict "namespaceSelector" (dict "matchExpressions" $terms)) }}
  {{- end }}
  - {{ toYaml $hook | indent 4 | trim }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
