{{- with index .Values.workers "pps-reconciler" }}
{{- if and .enabled (not .kruiseNamespace) }}
{{- $kinds := list }}
{{- range .workloads }}{{ $kinds = append $kinds (pick . "group" "version" "kind") }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{ include "kubebus.metadata" (list $ "pps-reconciler" "kruise-configuration") }}
data:
  PPS_Watch_Custom_Workload_WhiteList: {{ dict "workloads" $kinds | toJson | quote }}
{{- end }}
{{- end }}
