{{- if include "kubebus.webhooks" . }}
{{- $namespace := .Release.Namespace }}
{{- $host := printf "kubebus-pps-reconciler.%s.svc" $namespace }}
{{- $metadata := dict "name" (printf "pps-reconciler.%s.kubebus.io" $namespace) "labels" (include "kubebus.labels" (list . "pps-reconciler") | fromJson) }}
{{- $ca := "" }}
apiVersion: v1
kind: Service
metadata:
  {{ include "kubebus.metadata" (list . "pps-reconciler" "kubebus-pps-reconciler") }}
spec:
  selector: {{ include "kubebus.selector" "pps-reconciler" }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
{{- if .Values.webhooks.certManager.enabled }}
{{- $_ := set $metadata "annotations" (dict "cert-manager.io/inject-ca-from" (print $namespace "/kubebus-webhook")) }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{ include "kubebus.metadata" (list . "pps-reconciler" "kubebus-webhook") }}
spec:
  secretName: kubebus-webhook-tls
  dnsNames: [{{ $host }}]
  privateKey: {algorithm: ECDSA}
  {{- with .Values.webhooks.certManager.issuerRef }}
  issuerRef: {{ toJson . }}
  {{- else }}
  issuerRef: {kind: Issuer, name: kubebus-webhook}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{ include "kubebus.metadata" (list . "pps-reconciler" "kubebus-webhook") }}
spec:
  selfSigned: {}
  {{- end }}
{{- else }}
{{- $data := include "kubebus.certificate" (list . "kubebus-webhook-tls" (list $host)) | fromJson }}
{{- $ca = get $data "ca.crt" }}
apiVersion: v1
kind: Secret
metadata:
  {{ include "kubebus.metadata" (list . "pps-reconciler" "kubebus-webhook-tls") }}
type: kubernetes.io/tls
data: {{ toJson $data }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {{- toYaml $metadata | nindent 2 }}
webhooks:
  - name: pods.pps.kubebus.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: {namespace: {{ quote $namespace }}, name: kubebus-pps-reconciler, path: /mutate-pod}
      {{- with $ca }}
      caBundle: {{ . }}
      {{- end }}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    namespaceSelector:
      matchExpressions:
        # The webhook needs these pods, so they must not need the webhook.
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ concat (list "kube-system" $namespace) .Values.webhooks.skipNamespaces | uniq | toJson }}
        - {key: control-plane, operator: DoesNotExist}
    matchConditions:
      - name: stable-name
        expression: has(object.metadata.name) && object.metadata.name != ''
      - name: supportable-owner
        expression: >-
          has(object.metadata.ownerReferences) && object.metadata.ownerReferences.exists(owner,
            has(owner.controller) && owner.controller && owner.apiVersion.contains('/') &&
            !owner.apiVersion.startsWith('batch/') &&
            (!owner.apiVersion.startsWith('apps/') || owner.kind == 'StatefulSet'))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{- toYaml $metadata | nindent 2 }}
webhooks:
  - name: persistentpodstates.pps.kubebus.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: {namespace: {{ quote $namespace }}, name: kubebus-pps-reconciler, path: /validate-persistentpodstate}
      {{- with $ca }}
      caBundle: {{ . }}
      {{- end }}
    rules:
      - operations: [CREATE, UPDATE]
        apiGroups: [apps.kruise.io]
        apiVersions: [v1alpha1, v1beta1]
        resources: [persistentpodstates]
{{- end }}
