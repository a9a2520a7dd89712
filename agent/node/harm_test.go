package node

import (
	"testing"

	"cotenant/agent/share"
	"cotenant/sandbox/emu"
)

func TestACardCountsWhatItsJobsSuffer(t *testing.T) {
	r := newRig(t, emu.Spec{})
	r.run()
	r.end(r.submit(share.Options{Limit: "lots"}, shards(plainCard, 1)))
	greedy := r.submit(noOptions, shards(plainCard, 1))
	r.task(greedy, "", "fill", "")
	for range 2 {
		r.task(r.submit(share.Options{Mode: "timeslice"}, shards(plainCard, 2)), "", "info", saturate)
	}
	harm := func() *share.Harm { return r.Status().GPUs[plainCard].Harm }
	r.await("the refusal and the waits to be counted", func() bool { return harm().Noted[share.NoteOutOfMemory] > 0 && harm().WaitedSeconds > 0 })
	r.awaitSamples(greedy, 2)
	r.end(greedy)
	if got := harm(); got.Noted[share.NoteRefused] != 1 || got.Noted[share.NoteOutOfMemory] != 1 || got.RefusedAllocations != 1 || got.CappedSeconds != 0 {
		t.Errorf("got %+v", got)
	}
}
