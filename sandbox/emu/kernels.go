package emu

import (
	"cmp"
	"errors"
	"math"
	"os"
	"path/filepath"
	"time"
)

// fabricBytes holds a struct group of core/collective.c for each group.
const fabricBytes = (math.MaxUint16 + 1) * 24

// CollectiveKernel gives the first argument of a kernel that spins on the GPU until all the ranks of its
// group have started theirs, and then works for up to 4 s. A group serves one job: its kernels are matched
// in the order in which they start, so a job that is killed leaves the count uneven.
func CollectiveKernel(group uint16, ranks uint8, work time.Duration) uint64 {
	return 0xC0<<56 | uint64(ranks)<<48 | uint64(group)<<32 | uint64(min(max(work, 0), math.MaxUint32))
}

// SmallKernel gives the first argument of a kernel that runs beside the small kernels of its context's other streams.
func SmallKernel(length time.Duration) uint64 { return 0xC1<<56 | uint64(min(max(length, 0), 1<<50-1)) }

// makeFabric gives a machine a file of its own for collectives, or links it to a shared one.
func makeFabric(own, shared string) error {
	path, err := filepath.Abs(cmp.Or(shared, own))
	if err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(file.Truncate(fabricBytes), file.Chmod(0o666), file.Close()); err != nil || shared == "" {
		return err
	}
	return os.Symlink(path, own)
}
