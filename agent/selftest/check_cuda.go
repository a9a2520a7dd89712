package selftest

import (
	"fmt"

	"cotenant/agent/meter"
	"cotenant/agent/share"
)

// capBytes is the cap that the probe's commands expect.
const capBytes = share.GiB

var cudaChecks = []check{
	{"cuda.lookups", 0, contract("lookups"),
		"What cuGetProcAddress returns can be matched to the interposer's wrappers."},
	{"cuda.streams", 0, contract("streams"),
		"A thread can tell that another has unfinished work, on its per-thread default stream too, by asking the legacy stream."},
	{"cuda.graphs", 0, contract("graphs"),
		"A graph can be captured and launched while the interposer samples, and events carry the GPU's time."},
	{"cuda.pools", 0, contract("pools"),
		"A pool reports what it keeps after a free, and a trim gives that back."},
	{"cuda.mappings", soleUse, contract("mappings"),
		"Virtual memory that is released stays taken until it is unmapped."},
	{"cuda.capture-forks", 0, contract("forks"),
		"A capture stays whole when a stream joins it and is destroyed, as NCCL's do."},
	{"cuda.capture-events", 0, contract("capture_events"),
		"A thread in relaxed mode can ask about an earlier event during another's capture, and leaves the capture whole."},
	{"cuda.orphan-events", 0, contract("orphan_events"),
		"An event still tells of its stream's work after the stream has been destroyed."},
	{"cuda.blocking", 0, measured("blocking", "a call that is held up takes about 150 ms"),
		"Nothing. While one thread waits in a copy to pageable memory, another's queries and launches may wait too."},
}

// contract runs one of the probe's commands on the bare driver, and then under the interposer.
func contract(command string) func(*trial) error {
	return func(t *trial) error {
		if err := t.run(nil, t.probe(command)); err != nil {
			return fmt.Errorf("on the bare driver: %w", err)
		}
		page, env, err := t.newJob(meter.Settings{MemoryLimit: capBytes})
		if err != nil {
			return err
		}
		if err := t.run(env, t.probe(command)); err != nil {
			return fmt.Errorf("under the interposer only: %w", err)
		}
		t.see("it holds on the bare driver, and under the interposer")
		return attached(page)
	}
}

// measured runs one of the probe's commands that only give figures.
func measured(command, meaning string) func(*trial) error {
	return func(t *trial) error {
		t.observe(meaning)
		return t.run(nil, t.probe(command))
	}
}
