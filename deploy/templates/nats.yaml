{{- $nats := .Values.nats }}
{{- if not $nats.url }}
{{- if not $nats.tls.enabled }}{{ fail "the chart's NATS always uses TLS; nats.tls.enabled is for nats.url" }}{{ end }}
{{- if $nats.domain }}{{ fail "nats.domain needs a NATS of your own; set nats.url" }}{{ end }}
{{- if eq $nats.auth.method "creds" }}{{ fail "nats.auth.method creds needs a NATS of your own; set nats.url" }}{{ end }}
{{- if ne (empty $nats.tls.serverSecret) (empty $nats.tls.caSecret) }}{{ fail "set both nats.tls.serverSecret and nats.tls.caSecret, or neither" }}{{ end }}
{{- $namespace := .Release.Namespace }}
{{- $config := tpl (.Files.Get "nats.conf") . }}
{{- $script := .Files.Get "start-nats" }}
{{- /* NATS's other images have no shell, so their servers restart to load new users. */}}
{{- $hasShell := contains "alpine" $nats.image }}
{{- $knowsPasswords := and (eq $nats.auth.method "password") $nats.auth.generate }}
{{- if not $nats.tls.serverSecret }}
{{- /* localhost is for `kubectl port-forward`. */}}
{{- $hosts := list (printf "kubebus-nats.%s.svc" $namespace) (printf "*.kubebus-nats-peers.%s.svc" $namespace) "localhost" }}
{{- $data := include "kubebus.certificate" (list . "kubebus-nats-tls" $hosts) | fromJson }}
apiVersion: v1
kind: Secret
metadata:
  {{ include "kubebus.metadata" (list . "nats" "kubebus-nats-tls") }}
type: kubernetes.io/tls
data: {{ toJson $data }}
---
# Apart from the key, because a node may read the whole of each Secret that its pods mount.
apiVersion: v1
kind: Secret
metadata:
  {{ include "kubebus.metadata" (list . "nats" "kubebus-nats-ca") }}
data: {{ pick $data "ca.crt" | toJson }}
---
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{ include "kubebus.metadata" (list . "nats" "kubebus-nats") }}
data:
  nats.conf: |
    {{- $config | trim | nindent 4 }}
  start-nats: |
    {{- $script | trim | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{ include "kubebus.metadata" (list . "nats" "kubebus-nats") }}
spec:
  selector: {{ include "kubebus.selector" "nats" }}
  ports:
    - {name: client, port: 4222, appProtocol: tcp}
---
apiVersion: v1
kind: Service
metadata:
  {{ include "kubebus.metadata" (list . "nats" "kubebus-nats-peers") }}
spec:
  clusterIP: None
  # Servers become ready only once they have found one another.
  publishNotReadyAddresses: true
  selector: {{ include "kubebus.selector" "nats" }}
  ports:
    - {name: routes, port: 6222, appProtocol: tcp}
---
{{ include "kubebus.disruptionBudget" (list . "nats") }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{ include "kubebus.metadata" (list . "nats" "kubebus-nats") }}
spec:
  replicas: {{ $nats.replicas }}
  serviceName: kubebus-nats-peers
  podManagementPolicy: Parallel
  selector: {matchLabels: {{ include "kubebus.selector" "nats" }}}
  template:
    {{- $readAtStart := print $config ($hasShell | ternary $script (include "kubebus.account" (list . dict))) }}
    {{- $restart := dict "podAnnotations" (dict "kubebus.io/configuration" (sha256sum $readAtStart)) }}
    metadata: {{ include "kubebus.podMetadata" (list . "nats" (merge $restart (pick $nats "podLabels" "podAnnotations"))) }}
    spec:
      serviceAccountName: kubebus
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      {{- include "kubebus.pod" (list . $nats 65532) | nindent 6 }}
      topologySpreadConstraints:
        {{- include "kubebus.spread" "nats" | trim | nindent 8 }}
      containers:
        - name: nats
          image: {{ quote $nats.image }}
          {{- if $hasShell }}
          command: [sh, /etc/nats/config/start-nats]
          {{- end }}
          args: [--config, /etc/nats/config/nats.conf]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: GOMEMLIMIT, valueFrom: {resourceFieldRef: {resource: limits.memory}}}
            {{- if and (eq $nats.auth.method "password") (not $knowsPasswords) }}
            {{- range $name, $_ := include "kubebus.identities" . | fromJson }}
            - name: {{ include "kubebus.passwordVariable" (list $.Values.cluster $name) }}
              valueFrom: {secretKeyRef: {name: kubebus-user-{{ $name }}, key: password}}
            {{- end }}
            {{- end }}
          ports:
            - {name: client, containerPort: 4222}
            - {name: routes, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          # The whole check holds a rollout until this server has caught up on every stream.
          startupProbe: {httpGet: {path: /healthz, port: monitor}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 180}
          # This one fails on a server that is cut off from its peers, which takes it out of the Service.
          readinessProbe: {httpGet: {path: "/healthz?js-meta-only=true", port: monitor}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}, timeoutSeconds: 5, failureThreshold: 6}
          {{- if gt (int $nats.replicas) 1 }}
          # Lame duck mode: the server hands over what it leads, and then sends its clients away one by one.
          lifecycle: {preStop: {exec: {command: [nats-server, --signal, ldm=1]}}}
          {{- end }}
          resources: {{ toJson $nats.resources }}
          securityContext: {{ include "kubebus.containerSecurity" $nats }}
          volumeMounts:
            - {name: config, mountPath: /etc/nats/config, readOnly: true}
            - {name: tls, mountPath: /etc/nats/tls, readOnly: true}
            - {name: store, mountPath: /var/lib/nats}
      volumes:
        - name: config
          projected:
            defaultMode: 288 # 0440
            sources:
              - configMap: {name: kubebus-nats}
              {{- if $knowsPasswords }}
              - secret: {name: kubebus-nats-users}
              {{- else }}
              - configMap: {name: kubebus-nats-account}
              {{- end }}
        - name: tls
          secret: {secretName: {{ $nats.tls.serverSecret | default "kubebus-nats-tls" | quote }}, defaultMode: 288}
  {{- if not $nats.storage.persistent }}
        - {name: store, emptyDir: {sizeLimit: {{ $nats.storage.size }}}}
  {{- else }}
  volumeClaimTemplates:
    - metadata: {name: store}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ $nats.storage.size }}}}
        {{- with $nats.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
{{- end }}
