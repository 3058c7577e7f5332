package main

import (
	"context"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

const (
	clusterLabel = "cluster.x-k8s.io/cluster-name"
	byCluster    = "cluster"
)

var (
	clusterAPI = schema.GroupVersion{Group: "cluster.x-k8s.io", Version: "v1beta2"}
	// Each counter of status.workers, and the field that it sums.
	counters = map[string][]string{
		"desiredReplicas":   {"spec", "replicas"},
		"availableReplicas": {"status", "availableReplicas"},
	}
)

func object(kind string) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(clusterAPI.WithKind(kind))
	return object
}

// clusterJob sums a Cluster's MachineDeployments into status.workers.
type clusterJob struct{ client client.Client }

func (job clusterJob) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	cluster := object("Cluster")
	if err := job.client.Get(ctx, request.NamespacedName, cluster); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	var deployments unstructured.UnstructuredList
	deployments.SetGroupVersionKind(clusterAPI.WithKind("MachineDeploymentList"))
	own := client.MatchingFields{byCluster: request.Name}
	if err := job.client.List(ctx, &deployments, client.InNamespace(request.Namespace), own); err != nil {
		return reconcile.Result{}, err
	}
	patch := client.MergeFromWithOptions(cluster.DeepCopy(), client.MergeFromWithOptimisticLock{})
	changed := false
	for counter, source := range counters {
		var sum int64
		for _, deployment := range deployments.Items {
			count, _, _ := unstructured.NestedInt64(deployment.Object, source...)
			sum += count
		}
		old, found, _ := unstructured.NestedInt64(cluster.Object, "status", "workers", counter)
		changed = changed || !found || old != sum
		if err := unstructured.SetNestedField(cluster.Object, sum, "status", "workers", counter); err != nil {
			return reconcile.Result{}, err
		}
	}
	if !changed {
		return reconcile.Result{}, nil
	}
	return reconcile.Result{}, job.client.Status().Patch(ctx, cluster, patch)
}

func addClusters(ctx context.Context, mgr manager.Manager) error {
	if _, err := mgr.GetCache().GetInformer(ctx, object("Cluster")); err != nil {
		return err
	}
	name := func(deployment client.Object) []string { return []string{deployment.GetLabels()[clusterLabel]} }
	if err := mgr.GetFieldIndexer().IndexField(ctx, object("MachineDeployment"), byCluster, name); err != nil {
		return err
	}
	cluster := func(_ context.Context, deployment client.Object) []reconcile.Request {
		key := client.ObjectKey{Namespace: deployment.GetNamespace(), Name: name(deployment)[0]}
		return []reconcile.Request{{NamespacedName: key}}
	}
	return builder.ControllerManagedBy(mgr).
		For(object("Cluster")).
		Watches(object("MachineDeployment"), handler.EnqueueRequestsFromMapFunc(cluster)).
		Complete(clusterJob{mgr.GetClient()})
}
