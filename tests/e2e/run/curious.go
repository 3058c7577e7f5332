// Makes every kind of read, as `curious` in workers.py does, and writes the answers into a ConfigMap.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"

	. "kubebus.io/kubebus"
)

type configMap struct{ Data map[string]string }

func main() {
	worker := &Worker{Concurrency: 2}
	maps := Watch[configMap](worker, Feed{
		APIVersion: "v1", Kind: "ConfigMap", Namespace: os.Args[1], Fields: []string{"data.input"}, Keys: []string{"self"},
	})
	err := worker.Run(func(cx *Context, plan *Plan) error {
		source, err := maps.Get(cx, cx.Key)
		if source == nil {
			return err
		}
		all, _ := maps.All(cx)
		served, _ := maps.Served(cx)
		mayAct, _ := cx.MayAct(source.Target)
		fresh, _ := Fresh[configMap](cx, source.Target)
		absent, _ := Fresh[configMap](cx, maps.Target(source.Namespace+"/absent"))
		dry, _ := Ask[configMap](cx, source.Patch(Map{"data": Map{"dry": "run"}}))
		var refusal *Refusal
		if _, err := Ask[Map](cx, source.Patch(Map{"data": Map{"not a key": ""}})); !errors.As(err, &refusal) {
			return err
		}
		facts := []any{len(all), served, mayAct, fresh.Data.Data["other"], absent == nil, dry.Data["dry"], refusal.Code}
		plan.Add(source.Apply(Map{"data": Map{"output": fmt.Sprint(facts)}}), source.Warning("Asked", "é"))
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
}
