// Command go-contender holds the controller-runtime controllers that the benchmarks compare with.
//
//	go-contender clusters
//	go-contender pods JOB
//	go-contender pod-metadata JOB
//
// It prints "loaded" once its caches are.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

// As many reconciles at once as a worker has by default.
const concurrency = 16

func newManager(cluster *rest.Config) (manager.Manager, error) {
	cluster.QPS = -1 // No client throttle.
	return manager.New(cluster, manager.Options{
		// The bus leaves out managedFields too.
		Cache:      cache.Options{DefaultTransform: cache.TransformStripManagedFields()},
		Client:     client.Options{Cache: &client.CacheOptions{Unstructured: true}},
		Controller: config.Controller{MaxConcurrentReconciles: concurrency},
		Metrics:    metrics.Options{BindAddress: "0"},
	})
}

func run(ctx context.Context, args []string) error {
	cluster, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		return err
	}
	mgr, err := newManager(cluster)
	if err != nil {
		return err
	}
	switch {
	case len(args) == 1 && args[0] == "clusters":
		err = addClusters(ctx, mgr)
	case len(args) == 2 && args[0] == "pods":
		err = addPods(ctx, mgr, args[1], wholePod)
	case len(args) == 2 && args[0] == "pod-metadata":
		err = addPods(ctx, mgr, args[1], podMetadata)
	default:
		err = errors.New("usage: go-contender clusters | pods JOB | pod-metadata JOB")
	}
	if err != nil {
		return err
	}
	// A manager starts this once the informers that were asked for have synced.
	err = mgr.Add(manager.RunnableFunc(func(context.Context) error {
		_, err := fmt.Println("loaded")
		return err
	}))
	if err != nil {
		return err
	}
	return mgr.Start(ctx)
}

func main() {
	log.SetLogger(logr.Discard())
	if err := run(signals.SetupSignalHandler(), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}
