package emu_test

import (
	"fmt"
	"io"
	"path/filepath"
	"testing"
	"time"

	"cotenant/sandbox/emu"
)

const (
	rounds   = 20
	rankWork = 300 * time.Microsecond
)

type rank struct {
	*load
	rig   rig
	input io.Closer
}

func (r rig) rank(contract string, ranks uint8, streams int) rank {
	command := r.with(fmt.Sprint("KERNEL=", emu.CollectiveKernel(7, ranks, rankWork)), fmt.Sprint("ROUNDS=", rounds), fmt.Sprint("STREAMS=", streams)).
		command(contract, "rank")
	input := must(command.StdinPipe())
	return rank{r.start(command), r, input}
}

func (r rank) usage() emu.Usage { return usageOf(must(r.rig.Usage()), r.load) }

func (r rank) finish(kernels int) {
	r.t.Helper()
	check(r.t, r.input.Close())
	equal(r.t, r.end(), "success")
	usage := r.usage()
	equal(r.t, usage.Kernels, kernels)
	near(r.t, "work in µs", float64((usage.Busy - usage.Spin).Microseconds()), float64(kernels)*float64(rankWork.Microseconds()), 2)
}

func TestARankSpinsUntilAllTheOthersHaveStarted(t *testing.T) {
	contract := compileContract(t)
	spec := emu.Spec{GPUs: 2, Fabric: filepath.Join(t.TempDir(), "fabric")}
	here, there := newRig(t, spec), newRig(t, spec)
	ranks := []rank{here.rank(contract, 4, 1), here.rank(contract, 4, 1), here.with("CUDA_VISIBLE_DEVICES=1").rank(contract, 4, 1)}
	for _, rank := range ranks {
		eventually(t, "the rank spins", func() bool { return rank.usage().Spin > 20*time.Millisecond })
		equal(t, rank.usage().Kernels, 0)
	}
	// Nobody asks after the other machine, and its rank does not wait for its kernels until the rest have ended.
	for _, rank := range append(ranks, there.rank(contract, 4, 1)) {
		rank.finish(rounds)
	}
}

func TestRanksInTwoStreamsOfOneContextMeet(t *testing.T) {
	newRig(t, emu.Spec{}).rank(compileContract(t), 2, 2).finish(2 * rounds)
}
