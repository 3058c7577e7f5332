# examples/rust-worker, as a worker of your own.
workers:
  my-pod-counter:
    image: registry.example.com/my-pod-counter:1
    feeds: [{kind: Namespace, resource: namespaces}, {kind: Pod, resource: pods}]
    rules: [{apiGroups: [""], resources: [namespaces], verbs: [get, patch]}]
    env:
      TOKEN: {valueFrom: {secretKeyRef: {name: counter, key: token}}}
    volumes: [{name: scratch, emptyDir: {}}]
    volumeMounts: [{name: scratch, mountPath: /tmp}]
