# shellcheck shell=bash
# What the scenario is written in.

step() { printf '\n== [%d s] %s\n' "$SECONDS" "$*"; }

fail() {
  echo "FAILED: $*" >&2
  kubectl get pods --all-namespaces --output wide >&2
  exit 1
}

# eventually CMD...: runs it until it succeeds, for at most five minutes.
eventually() {
  local deadline=$((SECONDS + 300)) said
  until said=$("$@" 2>&1); do
    ((SECONDS < deadline)) || fail "$*"$'\n'"$said"
    sleep 1
  done
}

# prints TEXT CMD...: whether its output contains TEXT.
prints() {
  local said
  said=$("${@:2}" 2>&1) || true
  echo "$said"
  [[ $said == *"$1"* ]]
}

# field NAMESPACE OBJECT JSONPATH
field() { kubectl --namespace "$1" get "$2" --output "jsonpath={$3}"; }

k() { kubectl --namespace kubebus "$@"; }

# chart VERB CHART TAG [FLAG...]
chart() {
  helm "$1" kubebus "$2" --namespace kubebus --create-namespace --wait --timeout 10m \
    --set "image.repository=registry.example.com/kubebus,image.tag=$3,manifests.enabled=true" "${@:4}" >/dev/null
}

# Runs a command as the operator.
operator() {
  field kubebus secret/kubebus-nats-ca '.data.ca\.crt' | base64 -d >ca.crt
  field kubebus secret/kubebus-user-operator .data.password | base64 -d >password
  timeout 60 "$KUBEBUS" "$@" --nats-url tls://kubebus-nats.kubebus.svc:4222 --nats-ca-file ca.crt \
    --nats-user default.operator --nats-password-file password
}

# Each container that kubebus runs, with its node. A restart changes its line.
containers() {
  k get pods --output json |
    jq -r '.items[] | "\(.metadata.name) \(.spec.nodeName) \(.status.containerStatuses[0].containerID)"' | sort
}

is_settled() {
  k get pods --output json | jq -e 'all(.items[]; .spec.nodeName == "n1" and .metadata.deletionTimestamp == null
    and (.status.phase == "Succeeded" or .status.containerStatuses[0].ready))'
}

# Every pod runs on the real node, `doctor` finds no problem, and the simulated node's Lease is renewed.
works() {
  eventually is_settled
  eventually operator doctor
  local before
  before=$(field kube-node-lease lease/simulated .spec.renewTime)
  eventually is_renewed_since "$before"
  eventually kubectl wait node/simulated --for condition=Ready --timeout 0
}

is_renewed_since() { [[ $(field kube-node-lease lease/simulated .spec.renewTime) > $1 ]]; }

# A node with no taint, and with every label of the real one.
add_simulated_node() {
  kubectl get node n1 --output json | jq '{apiVersion, kind, status: {capacity: {cpu: "64", memory: "256Gi", pods: "500"}},
    metadata: {name: "simulated", annotations: {"kwok.x-k8s.io/node": "fake"},
      labels: (.metadata.labels + {"kubernetes.io/hostname": "simulated"})}}' | kubectl create -f -
  eventually kubectl wait node/simulated --for condition=Ready --timeout 0
}

comes_back_pinned() {
  eventually prints n1 field pinned persistentpodstate/db .status.podStates.db-0.nodeName
  kubectl --namespace pinned delete pod db-0
  runs_pinned
}

runs_pinned() {
  eventually kubectl --namespace pinned wait pod/db-0 --for condition=Ready --timeout 0
  [[ $(field pinned pod/db-0 '.spec.nodeSelector.kubernetes\.io/hostname') == n1 ]] || fail "db-0 is not pinned"
}

# Each pod of the outside worker has two containers, and both are ready.
has_only_sidecars() {
  k get pods --selector app.kubernetes.io/component=my-pod-counter --output json |
    jq -e '.items != [] and all(.items[]; [.status.containerStatuses[].ready] == [true, true])'
}

counts_again() {
  kubectl annotate namespace plain --overwrite example.com/running-pods=stale
  eventually prints 1 field "" namespace/plain '.metadata.annotations.example\.com/running-pods'
}

uninstall() {
  kubectl delete node simulated
  helm uninstall kubebus --namespace kubebus --wait
  eventually prints "No resources found" k get pods
  eventually prints "No resources found" kubectl get mutatingwebhookconfigurations,validatingwebhookconfigurations,validatingadmissionpolicies
  kubectl --namespace pinned delete pod db-0
  eventually kubectl --namespace pinned wait pod/db-0 --for condition=Ready --timeout 0
  kubectl delete namespace/{kubebus,pinned,plain}
}
