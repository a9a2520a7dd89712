package slurm

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Device is one entry of a node's list of GPUs, as Slurm sees it.
type Device struct {
	File   string
	Type   string
	Counts map[string]int // what it offers of "gpu", "shard" and "mps"
	Cores  string         // those that are near it, in Slurm's numbers; empty if gres.conf does not say
	Guest  GuestSlot      `json:",omitzero"`
}

var deviceLine = regexp.MustCompile(`Gres Name=(gpu|shard|mps) Type=(\S+) Count=(\d+) .*?File=(\S+)(?: Cores=([\d,-]+))?`)

var socketList = regexp.MustCompile(`\(S:[^)]*\)`)

// Devices lists a node's GPUs in the order to which Holding.Index refers. It asks slurmd, which
// resolves AutoDetect, includes and ranges as it does when it runs jobs.
func (c Client) Devices(ctx context.Context, node string) ([]Device, error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	text, err := runUnableToDelete(c.command(ctx, "slurmd", "-G", "-N", node))
	if err != nil { // A dynamic node is in no file, and slurmd fails on its name without a word.
		registered, askErr := c.Node(ctx, node)
		if askErr != nil {
			return nil, fmt.Errorf("slurmd -G -N %s: %.300s (%w). If the node is a dynamic one, start its slurmd first: %w", node, text, err, askErr)
		}
		text, err = runUnableToDelete(c.command(ctx, "slurmd", "-G", "-Z", "-N", node, "--conf", "Gres="+socketList.ReplaceAllString(registered.GRES, "")))
	}
	if err != nil {
		return nil, fmt.Errorf("slurmd -G -N %s: %.300s (%w)", node, text, err)
	}
	return parseDevices(string(text))
}

func parseDevices(text string) ([]Device, error) {
	var devices []Device
	lines := deviceLine.FindAllStringSubmatch(text, -1)
	for _, wantGPUs := range []bool{true, false} {
		for _, line := range lines {
			gres, gpuType := line[1], strings.TrimPrefix(line[2], "(null)")
			if (gres == "gpu") != wantGPUs {
				continue
			}
			count, err := strconv.Atoi(line[3])
			if err != nil {
				return nil, fmt.Errorf("slurmd -G: %w", err)
			}
			files, err := deviceFiles(line[4])
			if err != nil {
				return nil, fmt.Errorf("slurmd -G: %w", err)
			}
			for _, file := range files {
				if wantGPUs {
					devices = append(devices, Device{File: file, Type: gpuType, Cores: line[5], Counts: map[string]int{gres: 1}})
				} else if at := slices.IndexFunc(devices, func(d Device) bool { return d.File == file }); at >= 0 {
					devices[at].Counts[gres] = count / len(files)
				}
			}
		}
	}
	return devices, readGuestSlots(text, devices)
}

func deviceFiles(list string) ([]string, error) {
	if len(splitOutside(list, '[', ']')) > 1 && strings.Contains(list, "nvidia-cap") {
		return []string{list}, nil // MultipleFiles: one fixed MIG instance
	}
	return ExpandHosts(list)
}

// NodeName is Slurm's name for this host.
func (c Client) NodeName(ctx context.Context) (string, error) {
	aliases, _ := c.run(ctx, "scontrol", "show", "aliases")
	switch names := strings.Fields(aliases); len(names) {
	case 0:
		host, err := os.Hostname()
		host, _, _ = strings.Cut(host, ".")
		return host, err
	case 1:
		return names[0], nil
	default:
		return "", fmt.Errorf("this host runs the Slurm nodes %s: choose one with --node", strings.Join(names, ", "))
	}
}

// Version is a Slurm release, as in {23, 11, 5}.
type Version [3]int

// Before tells whether v is older than other.
func (v Version) Before(other Version) bool { return slices.Compare(v[:], other[:]) < 0 }

// Version is that of the installed commands.
func (c Client) Version(ctx context.Context) (Version, error) {
	text, err := c.run(ctx, "scontrol", "--version")
	if err != nil {
		return Version{}, err
	}
	var name string
	var v Version
	if _, err := fmt.Sscanf(text, "%s %d.%d.%d", &name, &v[0], &v[1], &v[2]); err != nil {
		return Version{}, fmt.Errorf("unexpected version %.40q: %w", text, err)
	}
	return v, nil
}

// Settings returns slurmctld's configuration, by the names that slurm.conf uses.
func (c Client) Settings(ctx context.Context) (map[string]string, error) {
	text, err := c.run(ctx, "scontrol", "show", "config")
	settings := map[string]string{}
	for line := range strings.Lines(text) {
		if key, value, ok := strings.Cut(line, "="); ok {
			settings[strings.TrimSpace(key)] = strings.TrimSpace(value)
		}
	}
	return settings, err
}
