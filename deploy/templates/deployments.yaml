{{- range $name, $identity := include "kubebus.identities" . | fromJson }}
{{- with $identity.deployment }}
{{- $core := has $name (list "watcher" "writer") }}
{{- $webhooks := $identity.webhooks }}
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
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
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
        - name: {{ quote $name }}
          image: {{ .image | default (include "kubebus.image" $) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: {{ toJson .args }}
          {{- include "kubebus.given" (pick . "command" "envFrom") | indent 10 }}
          env:
            {{- include "kubebus.env" (list $ $name .env) | trim | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 8080}
            {{- with $webhooks }}
            - {name: webhook, containerPort: {{ .port }}}
            {{- end }}
            {{- range .ports }}
            {{- if or (has .name (list "metrics" "webhook")) (eq (int .containerPort) 8080) }}
            {{- fail (printf "%s: the port 8080 and the port names metrics and webhook are the chart's; leave them out of ports" $name) }}
            {{- end }}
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
            {{- range .volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- include "kubebus.natsVolume" (list $ $name) | nindent 8 }}
        {{- with $webhooks }}
        - {name: webhook, secret: {secretName: {{ .certificate }}-tls, defaultMode: 288}}
        {{- end }}
        {{- range .volumes }}
        {{- if has .name (list "nats" "webhook") }}{{ fail (printf "%s: the volume name %s is taken; choose another" $name .name) }}{{ end }}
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
