# A pod that pps-reconciler pins, and one of the same shape in a namespace that has no PersistentPodState.
apiVersion: v1
kind: Namespace
metadata: {name: pinned}
---
apiVersion: v1
kind: Namespace
metadata: {name: plain}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  namespace: pinned
  name: db
  annotations:
    kruise.io/auto-generate-persistent-pod-state: "true"
    kruise.io/required-persistent-topology: kubernetes.io/hostname
spec:
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      containers: [{name: db, image: "localhost/pause:1"}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {namespace: plain, name: db}
spec:
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      containers: [{name: db, image: "localhost/pause:1"}]
