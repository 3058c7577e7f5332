# What each built-in worker may read and write, and its webhooks, in the format of `workers` in values.yaml. This is a template.
# A feed is granted on NATS to the worker, and in RBAC to the watcher. Rules are the worker's own RBAC.
{{- $workers := .Values.workers }}
{{- $pps := index $workers "pps-reconciler" | default dict }}
{{- $kruise := $pps.kruiseNamespace | default .Release.Namespace }}
{{- $pools := (index $workers "leader-pool" | default dict).poolNamespace | default .Release.Namespace }}

cluster-aggregator:
  events: true
  feeds:
    {{- range list "Cluster" "MachineDeployment" "MachinePool" "MachineSet" "Machine" }}
    - {group: cluster.x-k8s.io, version: v1beta2, kind: {{ . }}, resource: {{ lower . }}s}
    {{- end }}
    - {group: cluster.x-k8s.io, version: v1beta2, kind: ClusterClass, resource: clusterclasses}
    - group: apiextensions.k8s.io
      version: v1
      kind: CustomResourceDefinition
      resource: customresourcedefinitions
      metadataOnly: true
    {{- range (index $workers "cluster-aggregator" | default dict).controlPlanes }}
    - {{ toJson . }}
    {{- end }}
  rules:
    - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [get]}
    - {apiGroups: [cluster.x-k8s.io], resources: [clusters/status], verbs: [get, patch]}
    - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get]}

# templates/mirror-policy.yaml confines its writes to mirror pods.
hash-checker:
  events: true
  feeds:
    - {kind: Node, resource: nodes}
    - {kind: Pod, resource: pods}
  rules:
    - {apiGroups: [""], resources: [nodes], verbs: [get]}
    - {apiGroups: [""], resources: [pods], verbs: [get, create, patch, delete]}

leader-pool:
  env:
    KUBEBUS_POOL_NAMESPACE: {{ $pools | quote }}
  feeds:
    - {group: coordination.k8s.io, version: v1, kind: Lease, resource: leases, namespace: {{ $pools | quote }}}
    {{- range .Values.pools }}
    {{- with (. | default dict).lease }}
    {{- if ne .namespace $pools }}
    - {group: coordination.k8s.io, version: v1, kind: Lease, resource: leases, namespace: {{ .namespace | quote }}, name: {{ .name | quote }}}
    {{- end }}
    {{- end }}
    {{- end }}
  rules:
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch, delete], namespace: {{ $pools | quote }}}
    {{- range .Values.pools }}
    {{- with (. | default dict).lease }}
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create], namespace: {{ .namespace | quote }}}
    - apiGroups: [coordination.k8s.io]
      resources: [leases]
      resourceNames: [{{ .name | quote }}]
      verbs: [get, patch, delete]
      namespace: {{ .namespace | quote }}
    {{- end }}
    {{- end }}

lease-renewer:
  feeds:
    - {kind: Node, resource: nodes}
  rules:
    - {apiGroups: [""], resources: [nodes], verbs: [get]}
    - {apiGroups: [""], resources: [nodes/status], verbs: [get, patch]}
    - {apiGroups: [""], resources: [events], verbs: [create], namespace: default}
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update], namespace: kube-node-lease}

pod-simulator:
  events: true
  feeds:
    - {kind: Node, resource: nodes}
    - {kind: Pod, resource: pods}
  rules:
    - {apiGroups: [""], resources: [nodes], verbs: [get]}
    - {apiGroups: [""], resources: [pods], verbs: [get, delete]}
    - {apiGroups: [""], resources: [pods/status], verbs: [get, patch]}

# templates/namespace-policy.yaml confines its writes to namespaces to one label.
pps-reconciler:
  events: true
  env:
    KUBEBUS_KRUISE_NAMESPACE: {{ $kruise | quote }}
    {{- if .Values.webhooks.enabled }}
    KUBEBUS_LABEL_NAMESPACES: "true"
    {{- end }}
  feeds:
    {{- if .Values.webhooks.enabled }}
    - {kind: Namespace, resource: namespaces, metadataOnly: true}
    {{- end }}
    - {kind: Node, resource: nodes}
    - {kind: Pod, resource: pods}
    - {kind: ConfigMap, resource: configmaps, namespace: {{ $kruise | quote }}, name: kruise-configuration}
    - {group: apps, version: v1, kind: StatefulSet, resource: statefulsets}
    - {group: apps.kruise.io, version: v1beta1, kind: StatefulSet, resource: statefulsets}
    - {group: apps.kruise.io, kind: PersistentPodState, resource: persistentpodstates}
    {{- range $pps.workloads }}
    - {{ toJson . }}
    {{- end }}
  rules:
    - {apiGroups: [""], resources: [pods], verbs: [get]}
    - {apiGroups: [""], resources: [configmaps], resourceNames: [kruise-configuration], verbs: [get], namespace: {{ $kruise | quote }}}
    - {apiGroups: [apps, apps.kruise.io], resources: [statefulsets], verbs: [get]}
    - {apiGroups: [apps.kruise.io], resources: [persistentpodstates], verbs: [get, create, patch, delete]}
    - {apiGroups: [apps.kruise.io], resources: [persistentpodstates/status], verbs: [get, patch]}
    {{- range $pps.workloads }}
    - {apiGroups: [{{ .group | quote }}], resources: [{{ .resource }}, {{ .resource }}/scale], verbs: [get]}
    {{- end }}
  {{- if .Values.webhooks.enabled }}
    - {apiGroups: [""], resources: [namespaces], verbs: [get, patch]}
  mutatingWebhooks:
    # The second entry covers a namespace until it is labelled, and refuses nothing if no replica answers.
    {{- range $isLabelled := list true false }}
    - name: {{ $isLabelled | ternary "pods" "other-pods" }}.pps.kubebus.io
      path: /mutate-pod
      {{- if not $isLabelled }}
      failurePolicy: Ignore
      {{- end }}
      rules:
        - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
      namespaceSelector:
        matchExpressions:
          # The webhook needs these pods, so they must not need the webhook.
          - {{ include "kubebus.skippedNamespaces" $ }}
          - {key: control-plane, operator: DoesNotExist}
          - {key: kubebus.io/persistent-pod-states, operator: {{ $isLabelled | ternary "Exists" "DoesNotExist" }}}
      matchConditions:
        - name: stable-name
          expression: has(object.metadata.name) && object.metadata.name != ''
        - name: supportable-owner
          expression: >-
            has(object.metadata.ownerReferences) && object.metadata.ownerReferences.exists(owner,
              has(owner.controller) && owner.controller && owner.apiVersion.contains('/') &&
              !owner.apiVersion.startsWith('batch/') &&
              (!owner.apiVersion.startsWith('apps/') || owner.kind == 'StatefulSet'))
    {{- end }}
  validatingWebhooks:
    - name: persistentpodstates.pps.kubebus.io
      path: /validate-persistentpodstate
      rules:
        - {operations: [CREATE, UPDATE], apiGroups: [apps.kruise.io], apiVersions: [v1alpha1, v1beta1], resources: [persistentpodstates]}
  {{- end }}
