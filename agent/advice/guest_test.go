package advice

import (
	"testing"

	"cotenant/agent/share"
)

func TestAGuestIsAdvisedToStayOne(t *testing.T) {
	guest := func(r *share.Run) {
		r.Allocations[0] = share.Allocation{Mode: share.Guest, GRES: share.GuestGRES, GPUMemory: 80 * share.GiB, MemoryLimit: new(20 * share.GiB), CPUs: 1}
	}
	for want, run := range map[string]share.Run{
		"#SBATCH --gpu-guest=5G":  steady(1, 0.9, 4, guest),
		"#SBATCH --gpu-guest=20G": steady(1, 0.9, 19, guest),
		"#SBATCH --gpu-guest=30G": steady(1, 0.9, 4, guest, refused(24)),
		"":                        steady(1, 0.9, 4, guest, func(r *share.Run) { r.Usage.GPUMemory = nil }),
	} {
		if got := Next(run); got.Line != want {
			t.Errorf("want %q, got %+v", want, got)
		}
	}
}
