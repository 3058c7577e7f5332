{{- /* Renders nothing. It stops an install or an upgrade whose pods could land on a node that only pretends to run them. */}}
{{- $open := list }}
{{- range (lookup "v1" "Node" "" "").items }}
  {{- $labels := .metadata.labels | default dict }}
  {{- $isSimulated := or (eq (dig "annotations" "kwok.x-k8s.io/node" "" .metadata) "fake") (eq (dig "status" "nodeInfo" "kubeletVersion" "" .) "simulated") }}
  {{- $isBarred := or (hasKey $labels "kubebus.io/simulated") (ne (get $labels "kubernetes.io/os") "linux") }}
  {{- /* Kubernetes's own taints, such as not-ready, come and go. */}}
  {{- range dig "spec" "taints" list . }}
    {{- if not (or (eq .effect "PreferNoSchedule") (hasPrefix "node.kubernetes.io/" .key)) }}{{ $isBarred = true }}{{ end }}
  {{- end }}
  {{- range $key, $value := $.Values.defaults.nodeSelector }}{{ if or (not (hasKey $labels $key)) (ne (get $labels $key) $value) }}{{ $isBarred = true }}{{ end }}{{ end }}
  {{- if and $isSimulated (not $isBarred) }}{{ $open = append $open .metadata.name }}{{ end }}
{{- end }}
{{- /* An affinity of the user's own may keep the pods off them. */}}
{{- with ((.Values.defaults.affinity).nodeAffinity).requiredDuringSchedulingIgnoredDuringExecution | empty | ternary $open list }}
{{- fail (printf "kubebus's pods could land on %d simulated nodes, such as %s, and would never run. Taint those nodes, or label them: kubectl label node %s kubebus.io/simulated=true" (len .) (first .) (first .)) }}
{{- end }}
