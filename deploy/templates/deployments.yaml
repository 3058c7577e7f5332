{{- range $name, $identity := include "kubebus.identities" . | fromJson }}
{{- with $identity.deployment }}
{{- $core := has $name (list "watcher" "writer") }}
{{- $webhook := and (eq $name "pps-reconciler") (include "kubebus.webhooks" $) }}
{{- $env := .env }}
{{- if $webhook }}
{{- $env = merge $env (dict "KUBEBUS_WEBHOOK_CERT" "/etc/kubebus/webhook/tls.crt" "KUBEBUS_WEBHOOK_KEY" "/etc/kubebus/webhook/tls.key") }}
{{- end }}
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
    metadata:
      labels: {{ include "kubebus.labels" (list $ $name) }}
      {{- with .podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ $core | ternary (print "kubebus-" $name) "kubebus" }}
      automountServiceAccountToken: {{ $core }}
      {{- include "kubebus.pod" (list $ . 65532) | nindent 6 }}
      topologySpreadConstraints:
        {{- include "kubebus.spread" $name | trim | nindent 8 }}
      containers:
        - name: {{ quote $name }}
          image: {{ .image | default (include "kubebus.image" $) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: {{ toJson .args }}
          env:
            {{- include "kubebus.env" (list $ $name $env) | trim | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 8080}
            {{- if $webhook }}
            - {name: webhook, containerPort: 9443}
            {{- end }}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          {{- if $webhook }}
          # A replica that has once loaded its caches admits pods without NATS, so it must stay in its Service.
          startupProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 900}
          readinessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 5, timeoutSeconds: 5}
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          {{- else }}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 5, timeoutSeconds: 5}
          {{- end }}
          resources: {{ toJson .resources }}
          securityContext: {{ include "kubebus.containerSecurity" . }}
          volumeMounts:
            - {name: nats, mountPath: /etc/kubebus/nats, readOnly: true}
            {{- if $webhook }}
            - {name: webhook, mountPath: /etc/kubebus/webhook, readOnly: true}
            {{- end }}
      volumes:
        {{- include "kubebus.natsVolume" (list $ $name) | nindent 8 }}
        {{- if $webhook }}
        - {name: webhook, secret: {secretName: kubebus-webhook-tls, defaultMode: 288}}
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
