apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: shardsets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: ShardSet, plural: shardsets}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: kubeadmcontrolplanes.controlplane.cluster.x-k8s.io
  labels: {cluster.x-k8s.io/v1beta2: v1beta2}
spec:
  group: controlplane.cluster.x-k8s.io
  scope: Namespaced
  names: {kind: KubeadmControlPlane, plural: kubeadmcontrolplanes}
  versions:
    - name: v1beta2
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata: {namespace: shop, name: east}
spec: {replicas: 3}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {namespace: shop, name: east}
spec:
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: KubeadmControlPlane, name: east}
---
apiVersion: example.com/v1
kind: ShardSet
metadata:
  namespace: shop
  name: ledger
  annotations:
    kruise.io/auto-generate-persistent-pod-state: "true"
    kruise.io/required-persistent-topology: kubernetes.io/hostname
spec: {replicas: 1}
