{{- if and .Values.webhooks.enabled (hasKey (include "kubebus.identities" . | fromJson) "pps-reconciler") }}
{{- $name := printf "pps-reconciler.%s.kubebus.io" .Release.Namespace }}
# RBAC cannot grant one label, and a namespace's other labels decide such things as its Pod Security level.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{ include "kubebus.labels" (list . "pps-reconciler") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [namespaces]}
  matchConditions:
    - name: pps-reconciler
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:kubebus-pps-reconciler'
  variables:
    - {name: own, expression: "'kubebus.io/persistent-pod-states'"}
    - {name: before, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: after, expression: "object.metadata.?labels.orValue({})"}
  validations:
    - expression: >-
        variables.before.all(key, key == variables.own || key in variables.after) &&
        variables.after.all(key, key == variables.own || (key in variables.before && variables.before[key] == variables.after[key])) &&
        object.metadata.?annotations.orValue({}) == oldObject.metadata.?annotations.orValue({}) &&
        object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) &&
        object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([])
      reason: Forbidden
      message: pps-reconciler may change only the label kubebus.io/persistent-pod-states of a namespace
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{ include "kubebus.labels" (list . "pps-reconciler") }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
