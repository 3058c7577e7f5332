# What the writer may do for my-pod-counter when it runs with --impersonate.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubebus-my-pod-counter
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubebus-my-pod-counter
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kubebus-my-pod-counter
subjects:
  - kind: ServiceAccount
    namespace: kubebus
    name: kubebus-my-pod-counter
