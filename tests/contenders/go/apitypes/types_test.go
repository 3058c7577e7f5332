// Package apitypes tests shared/go with k8s.io/api, which that module may not depend on.
package apitypes

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"kubebus.io/kubebus"
)

func TestKubernetesTypesServeAsAFeedAndAsAChild(t *testing.T) {
	pod := corev1.Pod{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", CreationTimestamp: metav1.Unix(7, 0)},
		Spec:       corev1.PodSpec{Overhead: corev1.ResourceList{"cpu": resource.MustParse("100m")}},
		Status:     corev1.PodStatus{Phase: corev1.PodRunning},
	}
	worker := &kubebus.Worker{}
	pods := kubebus.Manage[corev1.Pod](worker, kubebus.Feed{APIVersion: "v1", Kind: "Pod"})
	plan, err := worker.Test(func(cx *kubebus.Context, plan *kubebus.Plan) error {
		found, err := pods.Get(cx, cx.Key)
		if found != nil {
			plan.AddChildren(found.Data)
		}
		return err
	}, "shop/web", pod)
	if err != nil {
		t.Fatal(err)
	}
	read := plan.Child("Pod", "web").(corev1.Pod)
	if read.CreationTimestamp.Unix() != 7 || read.Spec.Overhead.Cpu().MilliValue() != 100 || read.Status.Phase != "Running" {
		t.Fatal(read)
	}
}
