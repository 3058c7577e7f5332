# The admission webhooks of pps-reconciler. Before applying, set each clientConfig to where the replicas
# listen, with the caBundle of their certificate, and list the namespaces that run kubebus and NATS.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: kubebus-pps-reconciler
webhooks:
  - name: pods.pps.kubebus.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # A pod that starts without its pin would overwrite its own record, so it waits instead.
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: {namespace: kubebus, name: kubebus-pps-reconciler, path: /mutate-pod}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    namespaceSelector:
      matchExpressions:
        # The webhook needs these pods, so they must not need the webhook.
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, kubebus, nats]}
        - {key: control-plane, operator: DoesNotExist}
    matchConditions:
      # A generated name is still empty at admission, and never has a record.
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
metadata:
  name: kubebus-pps-reconciler
webhooks:
  - name: persistentpodstates.pps.kubebus.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: {namespace: kubebus, name: kubebus-pps-reconciler, path: /validate-persistentpodstate}
    rules:
      - operations: [CREATE, UPDATE]
        apiGroups: [apps.kruise.io]
        apiVersions: [v1alpha1, v1beta1]
        resources: [persistentpodstates]
