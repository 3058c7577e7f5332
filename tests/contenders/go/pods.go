package main

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

// podJob copies the label ask/NAME to the annotation answer/NAME.
type podJob struct {
	client            client.Client
	label, annotation string
	// An empty object of the type that is cached.
	blank func() client.Object
}

func (job podJob) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	pod := job.blank()
	if err := job.client.Get(ctx, request.NamespacedName, pod); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	asked, found := pod.GetLabels()[job.label]
	if !found || pod.GetAnnotations()[job.annotation] == asked {
		return reconcile.Result{}, nil
	}
	patch := client.MergeFromWithOptions(pod.DeepCopyObject().(client.Object), client.MergeFromWithOptimisticLock{})
	pod.SetAnnotations(labels.Merge(pod.GetAnnotations(), labels.Set{job.annotation: asked}))
	return reconcile.Result{}, job.client.Patch(ctx, pod, patch)
}

func wholePod() client.Object { return &corev1.Pod{} }

func podMetadata() client.Object {
	return &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}}
}

func addPods(ctx context.Context, mgr manager.Manager, name string, blank func() client.Object) error {
	if _, err := mgr.GetCache().GetInformer(ctx, blank()); err != nil {
		return err
	}
	job := podJob{client: mgr.GetClient(), label: "ask/" + name, annotation: "answer/" + name, blank: blank}
	return builder.ControllerManagedBy(mgr).For(blank()).Complete(job)
}
