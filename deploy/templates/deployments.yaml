{{- range $name, $identity := include "kubebus.identities" . | fromJson }}
{{- with $identity.deployment }}
{{- $core := has $name (list "watcher" "writer") }}
{{- $webhooks := $identity.webhooks }}
{{- $socketMount := dict "name" "kubebus-socket" "mountPath" "/run/kubebus" }}
{{- if and .sidecar $core }}{{ fail (printf "%s: only a worker of your own can have a sidecar" $name) }}{{ end }}
{{- $metadata := include "kubebus.metadata" (list $ $name (print "kubebus-" $name)) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{ $metadata }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ .replicas }}
  {{- end }}
  strategy:
    {{- if .recreate }}
    type: Recreate
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector: {matchLabels: {{ include "kubebus.selector" $name }}}
  template:
    metadata: {{ include "kubebus.podMetadata" (list $ $name .) }}
    spec:
      serviceAccountName: {{ $core | ternary (print "kubebus-" $name) "kubebus" }}
      automountServiceAccountToken: {{ $core }}
      {{- include "kubebus.pod" (list $ . 65532) | nindent 6 }}
      {{- include "kubebus.given" (pick . "initContainers" "topologySpreadConstraints") | indent 6 }}
      {{- if not .topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- include "kubebus.spread" $name | trim | nindent 8 }}
      {{- end }}
      containers:
        {{- range .ports }}
        {{- if or (has .name (list "metrics" "webhook")) (eq (int .containerPort) 8080) }}
        {{- fail (printf "%s: the port 8080 and the port names metrics and webhook are the chart's; leave them out of ports" $name) }}
        {{- end }}
        {{- end }}
        {{- /* With a sidecar, the first container is the runtime, and what concerns the image goes to the second. */}}
        {{- $first := . }}
        {{- if .sidecar }}
        {{- $first = dict "args" (list "run" $name "--socket=/run/kubebus/socket") "volumeMounts" (list $socketMount) }}
        {{- end }}
        - name: {{ quote $name }}
          image: {{ $first.image | default (include "kubebus.image" $) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: {{ toJson $first.args }}
          {{- include "kubebus.given" (pick $first "command" "envFrom") | indent 10 }}
          env:
            {{- include "kubebus.env" (list $ $name .env) | trim | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 8080}
            {{- with $webhooks }}
            - {name: webhook, containerPort: {{ .port }}}
            {{- end }}
            {{- range $first.ports }}
            - {{ toJson . }}
            {{- end }}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          {{- if and $webhooks $webhooks.builtIn }}
          # A replica that has once loaded its caches admits pods without NATS, so it must stay in its Service.
          startupProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 900}
          readinessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 5, timeoutSeconds: 5}
          {{- else }}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 5, timeoutSeconds: 5}
          {{- end }}
          {{- if $webhooks }}
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          {{- end }}
          resources: {{ toJson .resources }}
          securityContext: {{ include "kubebus.containerSecurity" . }}
          volumeMounts:
            - {name: nats, mountPath: /etc/kubebus/nats, readOnly: true}
            {{- if $webhooks }}
            - {name: webhook, mountPath: /etc/kubebus/webhook, readOnly: true}
            {{- end }}
            {{- range $first.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- if .sidecar }}
        - name: {{ $name }}-code
          image: {{ quote .image }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          {{- include "kubebus.given" (pick . "command" "args" "envFrom" "ports") | indent 10 }}
          env:
            {{- include "kubebus.variables" (merge (dict "KUBEBUS_SOCKET" "/run/kubebus/socket") .env) | trim | nindent 12 }}
          # The runtime's check fails when no worker greets it, so one that hangs is restarted too.
          # Until the runtime is up, only the startup probe runs, so waiting for it is no failure.
          startupProbe: {httpGet: {path: /healthz, port: 8080}, periodSeconds: 2, failureThreshold: 600}
          livenessProbe: {httpGet: {path: /healthz, port: 8080}, timeoutSeconds: 5, failureThreshold: 3}
          {{- if $webhooks }}
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          {{- end }}
          resources: {{ toJson .resources }}
          securityContext: {{ include "kubebus.containerSecurity" . }}
          volumeMounts: {{ append (.volumeMounts | default list) $socketMount | toJson }}
        {{- end }}
      volumes:
        {{- if .sidecar }}
        - {name: kubebus-socket, emptyDir: {}}
        {{- end }}
        {{- include "kubebus.natsVolume" (list $ $name) | nindent 8 }}
        {{- with $webhooks }}
        - {name: webhook, secret: {secretName: {{ .certificate }}-tls, defaultMode: 288}}
        {{- end }}
        {{- range .volumes }}
        {{- if has .name (list "nats" "webhook" "kubebus-socket") }}{{ fail (printf "%s: the volume name %s is taken; choose another" $name .name) }}{{ end }}
        - {{ toJson . }}
        {{- end }}
---
{{ include "kubebus.disruptionBudget" (list $ $name) }}
{{- if .autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{ $metadata }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: kubebus-{{ $name }}}
  minReplicas: {{ .replicas }}
  maxReplicas: {{ .autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ .autoscaling.cpuUtilization }}}}
{{- end }}
{{- end }}
{{- end }}
