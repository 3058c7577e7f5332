# What the writer may do for my-key-counter when it runs with --impersonate.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubebus-my-key-counter
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubebus-my-key-counter
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kubebus-my-key-counter
subjects:
  - kind: ServiceAccount
    namespace: kubebus
    name: kubebus-my-key-counter
