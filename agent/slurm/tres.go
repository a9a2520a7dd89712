package slurm

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

// maxCount keeps sums of counts far from overflow.
const maxCount = 1 << 30

// TRES is a list of Slurm's trackable resources, summed over a job's nodes.
type TRES struct {
	CPUs, Nodes int
	Memory      uint64 // bytes
	// GPUs counts as Slurm does, so a MIG slice that is a GRES of its own is one.
	GPUs, Shards, MPS int
	GPUType           string // several are joined by +
	// Guest says that it has a guest's place on a GPU. Before Slurm 23.02 such a place is named as a NIC is.
	Guest, NIC bool

	// GPUUtil is a percentage summed over GPUs, and GPUMemory is bytes. Only usage lists have them.
	GPUUtil, GPUMemory *float64
}

// HasGPU tells whether the list holds a GPU or a share of one.
func (t TRES) HasGPU() bool { return t.GPUs+t.Shards+t.MPS > 0 }

var migProfileForm = regexp.MustCompile(`\d+g\.\d+gb`)

// MIGProfile is the profile that the GPU's type names, as in a100_3g.20gb, or "".
func (t TRES) MIGProfile() string { return migProfileForm.FindString(t.GPUType) }

// gresCount keeps typed and untyped entries apart, since Slurm may list the same GPU under both.
type gresCount struct{ untyped, typed int }

// ParseTRES reads "cpu=4,mem=8G,gres/gpu:a100=1,gres/gpu=1", and GRES lists such as "gpu:a100:2".
func ParseTRES(list string) (TRES, error) {
	var tres TRES
	var gpus, shards, mps gresCount
	for item := range strings.SplitSeq(strings.ToLower(list), ",") {
		item = strings.TrimSpace(item)
		name, value, err := splitTRES(item)
		if err != nil {
			return TRES{}, err
		}
		kind, gpuType, _ := strings.Cut(name, ":")
		// A site may have a GRES that is named like one of Slurm's own resources.
		isGRES := strings.HasPrefix(item, "gres") || gpuType != "" || !strings.Contains(item, "=")
		if isGRES && (kind == "cpu" || kind == "node" || kind == "mem") {
			continue
		}
		switch kind {
		case "cpu":
			if tres.CPUs > 0 {
				err = errors.New("it is listed twice")
			} else if !strings.Contains(value, ":") { // in a usage list it is a time
				tres.CPUs, err = parseCount(value)
			}
		case "node":
			tres.Nodes, err = parseCount(value)
		case "mem":
			var bytes float64
			bytes, err = parseScaled(value, 1<<20)
			tres.Memory = uint64(bytes)
		case "gpu":
			err = tres.addGRES(&gpus, gpuType, value)
		case "shard":
			err = tres.addGRES(&shards, gpuType, value)
		case "mps":
			err = tres.addGRES(&mps, gpuType, value)
		case "guest":
			tres.Guest = value != "0"
		case "nic":
			tres.NIC = value != "0"
		case "gpuutil":
			tres.GPUUtil = new(float64)
			*tres.GPUUtil, err = parseScaled(value, 1)
		case "gpumem":
			tres.GPUMemory = new(float64)
			*tres.GPUMemory, err = parseScaled(value, 1)
		}
		if err != nil {
			return TRES{}, fmt.Errorf("%.40s: %w", name, err)
		}
	}
	tres.GPUs = max(gpus.untyped, gpus.typed)
	tres.Shards = max(shards.untyped, shards.typed)
	tres.MPS = max(mps.untyped, mps.typed)
	return tres, nil
}

func splitTRES(item string) (name, value string, err error) {
	item = strings.TrimPrefix(strings.TrimPrefix(item, "gres/"), "gres:")
	item, _, _ = strings.Cut(item, "(")
	if name, value, found := strings.Cut(item, "="); found || item == "" {
		if strings.Contains(value, "=") {
			return "", "", fmt.Errorf("%.40q is not one name=count: items are separated by commas", item)
		}
		return strings.TrimSpace(name), strings.TrimSpace(value), nil
	}
	if last := strings.LastIndexByte(item, ':'); last > 0 && item[0] >= 'a' {
		return item[:last], item[last+1:], nil
	}
	return "", "", fmt.Errorf("%.40q is not name=count", item)
}

func (t *TRES) addGRES(into *gresCount, gpuType, value string) error {
	count, err := parseCount(value)
	switch {
	case count == 0:
	case gpuType == "":
		into.untyped = count
	default:
		into.typed += count
		if t.GPUType == "" {
			t.GPUType = gpuType
		} else if t.GPUType != gpuType {
			t.GPUType += "+" + gpuType
		}
	}
	return err
}

// parseCount reads a whole number. sacct shortens 2048 to 2K unless it is given --noconvert.
func parseCount(text string) (int, error) {
	count, err := parseScaled(text, 1)
	if err != nil || count > maxCount || count != math.Trunc(count) && !strings.ContainsAny(text, "kK") {
		return 0, fmt.Errorf("%.40q is not a count", text)
	}
	return int(math.Round(count)), nil
}

// parseScaled reads a number with an optional binary suffix; without one, it is in units of bare.
func parseScaled(text string, bare float64) (float64, error) {
	number, unit := text, bare
	if text != "" {
		if power := strings.IndexByte("kmgtp", text[len(text)-1]|0x20); power >= 0 {
			number, unit = text[:len(text)-1], math.Ldexp(1, 10*(power+1))
		}
	}
	value, err := parseDecimal(number)
	if err != nil || !(value >= 0 && value*unit < 1<<62) {
		return 0, fmt.Errorf("%.40q is not an amount", text)
	}
	return value * unit, nil
}

// parseDecimal is quick for whole numbers, which nearly all of a dump's are.
func parseDecimal(text string) (float64, error) {
	if whole, err := strconv.Atoi(text); err == nil {
		return float64(whole), nil
	}
	return strconv.ParseFloat(text, 64)
}
