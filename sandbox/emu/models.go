package emu

import (
	"maps"
	"slices"
)

// model describes a kind of GPU. Sizes are those that nvidia-smi lists.
type model struct {
	name                   string
	memoryMiB, reservedMiB uint32
	sms, capability        uint32
	idleWatts, limitWatts  uint32
	pciDevice              uint32
	profiles               []profile
}

// shape is what a MIG profile has in common across models.
type shape struct {
	Constant, ID                uint32
	ComputeSlices, MemorySlices uint32
	Starts                      uint32 // a bit for each legal first memory slice
	MaxCount                    uint32
}

// size is what differs.
type size struct {
	name           string
	sms, memoryMiB uint32
}

func (s shape) sized(size size) profile {
	p := profile{shape: s, SMs: size.sms, MemoryMiB: size.memoryMiB}
	copy(p.Name[:], size.name)
	return p
}

func (s size) withMedia() size {
	s.name += "+me"
	return s
}

// sevenSlices gives the profiles of the A100 and its successors.
func sevenSlices(one, oneDouble, two, three, four, seven size) []profile {
	return []profile{
		shape{0, 19, 1, 1, 0b1111111, 7}.sized(one),
		shape{7, 20, 1, 1, 0b1111111, 1}.sized(one.withMedia()),
		shape{9, 15, 1, 2, 0b1010101, 4}.sized(oneDouble),
		shape{1, 14, 2, 2, 0b10101, 3}.sized(two),
		shape{2, 9, 3, 4, 0b10001, 2}.sized(three),
		shape{3, 5, 4, 4, 0b1, 1}.sized(four),
		shape{4, 0, 7, 8, 0b1, 1}.sized(seven),
	}
}

// fourSlices gives the A30's profiles, where the same ids mean other sizes.
func fourSlices(one, two, four size) []profile {
	return []profile{
		shape{0, 14, 1, 1, 0b1111, 4}.sized(one),
		shape{7, 21, 1, 1, 0b1111, 1}.sized(one.withMedia()),
		shape{1, 5, 2, 2, 0b101, 2}.sized(two),
		shape{8, 6, 2, 2, 0b101, 1}.sized(two.withMedia()),
		shape{3, 0, 4, 4, 0b1, 1}.sized(four),
	}
}

var models = map[string]model{
	"a100-80gb": {"NVIDIA A100-SXM4-80GB", 81920, 767, 108, 80, 60, 400, 0x20b2, sevenSlices(
		size{"1g.10gb", 14, 9728}, size{"1g.20gb", 14, 19968}, size{"2g.20gb", 28, 19968},
		size{"3g.40gb", 42, 40192}, size{"4g.40gb", 56, 40192}, size{"7g.80gb", 98, 80640})},
	"a100-40gb": {"NVIDIA A100-SXM4-40GB", 40960, 519, 108, 80, 52, 400, 0x20b0, sevenSlices(
		size{"1g.5gb", 14, 4864}, size{"1g.10gb", 14, 9856}, size{"2g.10gb", 28, 9856},
		size{"3g.20gb", 42, 19968}, size{"4g.20gb", 56, 19968}, size{"7g.40gb", 98, 40192})},
	"a30": {"NVIDIA A30", 24576, 412, 56, 80, 30, 165, 0x20b7, fourSlices(
		size{"1g.6gb", 14, 5952}, size{"2g.12gb", 28, 11968}, size{"4g.24gb", 56, 24000})},
	"h100-80gb": {"NVIDIA H100 80GB HBM3", 81559, 328, 132, 90, 70, 700, 0x2330, sevenSlices(
		size{"1g.10gb", 16, 9984}, size{"1g.20gb", 26, 20096}, size{"2g.20gb", 32, 20096},
		size{"3g.40gb", 60, 40448}, size{"4g.40gb", 64, 40448}, size{"7g.80gb", 132, 81152})},
	"h200": {"NVIDIA H200", 143771, 411, 132, 90, 75, 700, 0x2335, sevenSlices(
		size{"1g.18gb", 16, 16384}, size{"1g.35gb", 26, 33280}, size{"2g.35gb", 32, 33280},
		size{"3g.71gb", 60, 71424}, size{"4g.71gb", 64, 71424}, size{"7g.141gb", 132, 143360})},
	"b200": {"NVIDIA B200", 183359, 575, 148, 100, 140, 1000, 0x2901, sevenSlices(
		size{"1g.23gb", 16, 22272}, size{"1g.45gb", 30, 45312}, size{"2g.45gb", 36, 45312},
		size{"3g.90gb", 72, 91648}, size{"4g.90gb", 72, 91648}, size{"7g.180gb", 148, 182784})},
	"v100": {"Tesla V100-SXM2-32GB", 32768, 267, 80, 70, 42, 300, 0x1db5, nil},
}

// Models lists the values of Spec.Model.
func Models() []string { return slices.Sorted(maps.Keys(models)) }

type driver struct {
	branch, release, cuda uint32
	version               string
}

var drivers = map[string]driver{
	"535.54": {535, 54, 12020, "535.54.03"},
	"535":    {535, 261, 12020, "535.261.03"},
	"550":    {550, 163, 12040, "550.163.01"},
	"580":    {580, 95, 13000, "580.95.05"},
	"595":    {595, 45, 13020, "595.45.04"},
	"615":    {615, 10, 13040, "615.10.01"},
}
