{{- if .Values.manifests.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{ include "kubebus.metadata" (list . "manifests" "kubebus-manifests") }}
spec:
  selector: {matchLabels: {{ include "kubebus.selector" "manifests" }}}
  template:
    metadata: {{ include "kubebus.podMetadata" (list . "manifests" .Values.manifests) }}
    spec:
      serviceAccountName: kubebus
      automountServiceAccountToken: false
      {{- /* kubeadm's manifests can be read only by their owner, root. */}}
      {{- include "kubebus.pod" (list . .Values.manifests 0) | nindent 6 }}
      containers:
        - name: manifests
          image: {{ include "kubebus.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [manifests, publish]
          env:
            {{- include "kubebus.env" (list . "manifests" (merge (dict "KUBEBUS_DIR" "/manifests") (.Values.defaults.env | default dict))) | trim | nindent 12 }}
            - {name: KUBEBUS_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports:
            - {name: metrics, containerPort: 8080}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5}
          resources: {{ toJson .Values.manifests.resources }}
          securityContext: {{ include "kubebus.containerSecurity" .Values.manifests }}
          volumeMounts:
            - {name: nats, mountPath: /etc/kubebus/nats, readOnly: true}
            - {name: manifests, mountPath: /manifests, readOnly: true}
      volumes:
        {{- include "kubebus.natsVolume" (list . "manifests") | nindent 8 }}
        - {name: manifests, hostPath: {path: {{ quote .Values.manifests.dir }}, type: Directory}}
{{- end }}
