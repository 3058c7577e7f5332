package kubebus

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"
)

const pass = `{"type":"pass","id":1,"key":"k","time":"2025-01-01T00:00:00Z"}`

type pod struct{ Status struct{ Phase string } }

func equal(t *testing.T, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// parse leaves out the fields that are empty texts.
func parse(line string) (message Map) {
	for _, name := range []string{"namespace", "plural", "subresource"} {
		line = strings.ReplaceAll(line, fmt.Sprintf(`%q:"",`, name), "")
	}
	if err := json.Unmarshal([]byte(line), &message); err != nil {
		panic(err)
	}
	return message
}

// exchange plays the runtime. It gives the hello, and the worker's reply to each line.
func exchange(t *testing.T, w *Worker, decide Decide, lines ...string) (heard []Map) {
	ours, theirs := net.Pipe()
	ended := make(chan error)
	go func() { ended <- w.serve(theirs, decide) }()
	replies := bufio.NewScanner(ours)
	for _, line := range append([]string{""}, lines...) {
		if line != "" {
			fmt.Fprintln(ours, line)
		}
		replies.Scan()
		heard = append(heard, parse(replies.Text()))
	}
	ours.Close()
	equal(t, <-ended, nil)
	return heard
}

func TestTheDocumentedExchangeIsWhatHappens(t *testing.T) {
	page, err := os.ReadFile("../../docs/socket.md")
	equal(t, err, nil)
	var ours []Map
	var theirs []string
	for line := range strings.Lines(string(page)) {
		if message, found := strings.CutPrefix(line, "worker:  "); found {
			ours = append(ours, parse(message))
		} else if message, found := strings.CutPrefix(line, "runtime: "); found {
			theirs = append(theirs, strings.TrimSpace(message))
		}
	}
	w := &Worker{Version: "0.1.0"}
	namespaces := Watch[struct{ Metadata struct{ Annotations Map } }](w, Feed{
		APIVersion: "v1", Kind: "Namespace", Keys: []string{"self"}, May: []string{"patch"},
	})
	pods := Watch[pod](w, Feed{APIVersion: "v1", Kind: "Pod", Indexes: []string{"namespace"}})
	decide := func(cx *Context, plan *Plan) error {
		namespace, _ := namespaces.Get(cx, cx.Key)
		all, _ := pods.List(cx, "namespace", namespace.Name)
		count := fmt.Sprint(len(all))
		patch := Map{"metadata": Map{"annotations": Map{"example.com/running-pods": count}}}
		plan.Add(namespace.Patch(patch).Because("running pods: " + count))
		return nil
	}
	equal(t, exchange(t, w, decide, theirs...), ours)
}

func TestEachMistakeFailsItsPassAndIsNamed(t *testing.T) {
	for cause, decide := range map[string]Decide{
		"no luck":           func(*Context, *Plan) error { return errors.New("no luck") },
		"panic: boom":       func(*Context, *Plan) error { panic("boom") },
		"unsupported value": func(_ *Context, plan *Plan) error { plan.Status = math.NaN(); return nil },
		"over 16 MiB":       func(_ *Context, plan *Plan) error { plan.Status = make([]byte, 13<<20); return nil },
	} {
		heard := exchange(t, &Worker{}, decide, pass, `{"type":"ping"}`)
		equal(t, strings.Contains(fmt.Sprint(heard[1]["message"]), cause), true)
		equal(t, heard[2]["type"], "pong")
	}
}

func TestAnIgnoredErrorStillDiscardsThePlan(t *testing.T) {
	w := &Worker{}
	pods := Watch[pod](w, Feed{APIVersion: "v1", Kind: "Pod"})
	decide := func(cx *Context, plan *Plan) error {
		if found, _ := pods.Get(cx, cx.Key); found == nil {
			plan.AddChildren()
		}
		return nil
	}
	for answer, end := range map[string]string{
		`"result":null`:       "map[children:[] id:1 type:plan]",
		`"unknown":"loading"`: "message:unknown: loading type:failure",
		`"result":{"kind":"Pod","metadata":{"name":"k"},"status":{"phase":1}}`: "cannot decode Pod k",
	} {
		heard := exchange(t, w, decide, pass, `{"type":"answer","id":1,`+answer+`}`)
		if !strings.Contains(fmt.Sprint(heard[2]), end) {
			t.Errorf("%v lacks %s", heard[2], end)
		}
	}
}

func TestTheShortestTimerIsKeptAndRoundedUp(t *testing.T) {
	heard := exchange(t, &Worker{}, func(_ *Context, plan *Plan) error {
		plan.AgainIn(1500 * time.Microsecond)
		plan.AgainIn(time.Hour)
		return nil
	}, pass)
	equal(t, heard[1], Map{"type": "plan", "id": 1.0, "again_in_ms": 2.0})
}

func TestAStructDeclaresItsFields(t *testing.T) {
	type tree struct{ Children []tree }
	type embedded struct{ Kind string }
	type object struct {
		embedded
		Spec struct {
			Node       string `json:"nodeName,omitempty"`
			Containers []struct{ Image string }
			TLS        *struct{ Host string }
			At         time.Time
			Tree       tree
			Skipped    int `json:"-"`
		}
	}
	want := "kind spec.nodeName spec.containers.image spec.tls spec.at spec.tree.children"
	equal(t, fieldsOf(reflect.TypeFor[object]()), strings.Fields(want))
	equal(t, fieldsOf(reflect.TypeFor[struct{}]()), []string{})
	equal(t, fieldsOf(reflect.TypeFor[Map]()), []string(nil))
}

func TestEachIndexFindsItsObjectWithOnlyTheDeclaredFields(t *testing.T) {
	given := json.RawMessage(`{"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "a", "image": "i"}, {"name": "b"}]},
		"metadata": {"namespace": "shop", "name": "p", "labels": {"a.b/c": "web"},
			"ownerReferences": [{"kind": "Job", "name": "j"}, {"kind": "Node", "name": "n"}]}}`)
	for index, value := range map[string]string{
		"self": "shop/p", "namespace": "shop", "owner:Job": "shop/j", "label:a.b/c": "web",
		"namespace/label:a.b/c": "shop/web", "field:spec.containers.name": "b",
	} {
		w := &Worker{}
		pods := Watch[Map](w, Feed{APIVersion: "v1", Kind: "Pod", Indexes: []string{index}, Fields: []string{"spec.containers.image"}})
		_, err := w.Test(func(cx *Context, _ *Plan) error {
			found, _ := pods.List(cx, index, value)
			none, _ := pods.List(cx, index, "shop/n")
			equal(t, [2]int{len(found), len(none)}, [2]int{1, 0})
			equal(t, fmt.Sprint(found[0].Data["spec"]), "map[containers:[map[image:i] map[]]]")
			return nil
		}, "k", given)
		equal(t, err, nil)
	}
}

func TestAFixtureThatNoReadCouldFindIsNamed(t *testing.T) {
	w := &Worker{}
	pods := Watch[Map](w, Feed{APIVersion: "v1", Kind: "Pod", Indexes: []string{"label:app"}})
	decide := func(cx *Context, _ *Plan) error {
		others, _ := pods.List(cx, "label:app", "web")
		equal(t, len(others), 0)
		_, err := pods.Get(cx, cx.Key)
		return err
	}
	for kind, cause := range map[string]string{"pod": "v1 pod, which the worker", "Pod": `key is "p"`} {
		metadata := Map{"name": "p", "labels": Map{"App": "web"}}
		_, err := w.Test(decide, "shop/p", Map{"apiVersion": "v1", "kind": kind, "metadata": metadata})
		equal(t, strings.Contains(fmt.Sprint(err), cause), true)
	}
}
