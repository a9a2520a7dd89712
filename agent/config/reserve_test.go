package config

import (
	"testing"

	"cotenant/agent/share"
)

func TestHopperGetsALargerReserveUnlessTheAdminChoseOne(t *testing.T) {
	for text, wantMiB := range map[string][2]uint64{
		"":                                {512, 768},
		"memory: {context_reserve: }":     {512, 768},
		"Memory: {Context_Reserve: 512M}": {512, 512},
		"memory: {context_reserve: 0}":    {0, 0},
		"gpus: [{match: nvidia0, context_reserve: 512M}]": {512, 512},
		"gpus: [{match: nvidia1, context_reserve: 1G}]":   {512, 768},
	} {
		config, err := Parse([]byte(text))
		if err != nil {
			t.Fatalf("%q: %v", text, err)
		}
		for i, major := range []int{8, 9} {
			if got := uint64(config.ForCapability(major).ForGPU("GPU-0", "/dev/nvidia0", "").Memory.ContextReserve); got != wantMiB[i]*share.MiB {
				t.Errorf("%q on capability %d: %d MiB, want %d", text, major, got/share.MiB, wantMiB[i])
			}
		}
	}
}
