{{- if .Values.crds.install }}
{{- /* Hooks, so that the right to create CRDs lasts only as long as the Job. */}}
{{- $role := printf "kubebus:%s:crds" .Release.Namespace }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{ include "kubebus.metadata" (list . "crds" "kubebus-crds") }}
  annotations: {{ toJson $hook }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $role }}
  labels: {{ include "kubebus.labels" (list . "crds") }}
  annotations: {{ toJson $hook }}
rules:
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [create]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get, patch]
    resourceNames:
      - persistentpodstates.apps.kruise.io
      {{- range list "clusters" "clusterclasses" "machinedeployments" "machinepools" "machinesets" "machines" }}
      - {{ . }}.cluster.x-k8s.io
      {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $role }}
  labels: {{ include "kubebus.labels" (list . "crds") }}
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $role }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ quote .Release.Namespace }}, name: kubebus-crds}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{ include "kubebus.metadata" (list . "crds" "kubebus-crds") }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  backoffLimit: 3
  template:
    metadata: {{ include "kubebus.podMetadata" (list . "crds" (pick .Values.defaults "podLabels")) }}
    spec:
      restartPolicy: Never
      serviceAccountName: kubebus-crds
      automountServiceAccountToken: true
      {{- include "kubebus.pod" (list . .Values.defaults 65532) | nindent 6 }}
      containers:
        - name: crds
          image: {{ include "kubebus.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [crds, --install]
          resources: {{ toJson .Values.defaults.resources }}
          securityContext: {{ include "kubebus.containerSecurity" .Values.defaults }}
{{- end }}
