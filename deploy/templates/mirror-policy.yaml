{{- if dig "hash-checker" "enabled" false .Values.workers }}
{{- $name := printf "hash-checker.%s.kubebus.io" .Release.Namespace }}
# Whoever may create any pod may read any Secret through it. A mirror pod can refer to none, and no kubelet runs it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{ include "kubebus.labels" (list . "hash-checker") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE, DELETE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
  matchConditions:
    - name: hash-checker
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:kubebus-hash-checker'
  variables:
    - name: pod
      expression: "request.operation == 'CREATE' ? object : oldObject"
  validations:
    - expression: has(variables.pod.metadata.annotations) && 'kubernetes.io/config.mirror' in variables.pod.metadata.annotations
      reason: Forbidden
      message: hash-checker may write only mirror pods
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{ include "kubebus.labels" (list . "hash-checker") }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
