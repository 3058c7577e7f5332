package main

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

// podJob copies the label ask/NAME to the annotation answer/NAME.
type podJob struct {
	client            client.Client
	label, annotation string
}

func (job podJob) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	var pod corev1.Pod
	if err := job.client.Get(ctx, request.NamespacedName, &pod); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	asked, found := pod.Labels[job.label]
	if !found || pod.Annotations[job.annotation] == asked {
		return reconcile.Result{}, nil
	}
	patch := client.MergeFromWithOptions(pod.DeepCopy(), client.MergeFromWithOptimisticLock{})
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, job.annotation, asked)
	return reconcile.Result{}, job.client.Patch(ctx, &pod, patch)
}

func addPods(ctx context.Context, mgr manager.Manager, name string) error {
	if _, err := mgr.GetCache().GetInformer(ctx, &corev1.Pod{}); err != nil {
		return err
	}
	job := podJob{client: mgr.GetClient(), label: "ask/" + name, annotation: "answer/" + name}
	return builder.ControllerManagedBy(mgr).For(&corev1.Pod{}).Complete(job)
}
