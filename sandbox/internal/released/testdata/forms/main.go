// Command forms writes a release's stored and sent types with every field set. ../../pin runs it
// inside that release's source tree, with the folder for the fixtures as its argument.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"reflect"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/agent/summary"
	"cotenant/db"
)

// filler gives each field a value of its own, so that two fields cannot be swapped unnoticed.
type filler struct{ count int }

func (f *filler) fill(value reflect.Value) {
	f.count++
	switch kind := value.Kind(); {
	case !value.CanSet():
	case value.Type() == reflect.TypeFor[time.Time]():
		value.Set(reflect.ValueOf(time.Unix(1767225600+int64(f.count), 0).UTC()))
	case kind == reflect.Bool:
		value.SetBool(true)
	case kind == reflect.String:
		value.SetString(fmt.Sprint("text", f.count))
	case value.CanInt():
		value.SetInt(int64(f.count))
	case kind == reflect.Uint64: // most are sizes, which a summary rounds to MiB
		value.SetUint(uint64(f.count) * share.MiB)
	case value.CanUint():
		value.SetUint(uint64(f.count))
	case value.CanFloat():
		value.SetFloat(float64(f.count))
	case kind == reflect.Pointer:
		value.Set(reflect.New(value.Type().Elem()))
		f.fill(value.Elem())
	case kind == reflect.Map:
		value.Set(reflect.ValueOf(map[string]string{"NAME": fmt.Sprint("text", f.count)}))
	case kind == reflect.Slice:
		value.Set(reflect.MakeSlice(value.Type(), 1, 1))
		f.fill(value.Index(0))
	case kind == reflect.Array:
		f.fill(value.Index(3))
	case kind == reflect.Struct:
		for _, field := range value.Fields() {
			f.fill(field)
		}
	}
}

func full[T any]() (value T) {
	new(filler).fill(reflect.ValueOf(&value).Elem())
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func write(name string, content []byte) {
	check(os.WriteFile(filepath.Join(os.Args[1], name), content, 0o644))
}

func writeJSON(name string, value any) {
	text, err := json.Marshal(value)
	check(err)
	write(name, append(text, '\n'))
}

func main() {
	ctx := context.Background()
	check(os.MkdirAll(filepath.Join(os.Args[1], "forms"), 0o755))
	writeJSON("forms/request.json", full[api.Request]())
	writeJSON("forms/reply.json", full[api.Reply]())
	writeJSON("forms/offer.json", full[share.Offer]())
	writeJSON("forms/slurm-job.json", full[slurm.Job]())
	writeJSON("forms/outbox-entry.json", full[db.Entry]())
	write("forms/reply.records", full[api.Reply]().Records())

	run := full[share.Run]()
	point := run.Usage.Timeline.Points[0]
	point.GPUMemory.Mean, point.GPUMemory.Peak = float64(share.GiB), float64(2*share.GiB) // the database rounds these
	writeJSON("forms/run.json", run)
	write("forms/summary.txt", []byte(summary.Encode(run)+"\n"))
	decoded, err := summary.Decode(summary.Encode(run))
	check(err)
	writeJSON("forms/summary.json", decoded)

	// The full run joins the database that the agent wrote, and all of that is then read back.
	store, err := db.Open(filepath.Join(os.Args[1], "state", "cotenant.db"))
	check(err)
	check(store.SaveRun(ctx, &run))
	page, err := store.Runs(ctx, share.Query{}, db.Visibility{All: true})
	check(err)
	writeJSON("runs.json", page.Runs)
	samples, err := store.Samples(ctx, page.Runs[0].Key)
	check(err)
	writeJSON("samples.json", samples)
	waiters, err := store.LoadState(ctx, "waiters")
	check(err)
	write("waiters.json", append(waiters, '\n'))
	check(store.Close())
}
