package setup

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"cotenant/agent/slurm"
)

// inventoryTimeout allows for a driver that has to wake every GPU first.
const inventoryTimeout = time.Minute

// Inventory is what `cotenantd inventory` prints: the facts of a node that need NVML or SQLite's package.
type Inventory struct {
	Driver  string `json:"driver"`
	Sockets int    `json:"sockets"`
	GPUs    []GPU  `json:"gpus"` // by device number

	MPSControl      string `json:"mps_control"`       // empty if it is not installed
	StateDirProblem string `json:"state_dir_problem"` // empty if there is none

	// These two are known only on a node with a GPU in MIG mode.
	MIGByUser        bool   `json:"mig_by_user,omitempty"` // the kernel can keep users apart, but not one user's jobs
	MIGFilterProblem string `json:"mig_filter_problem,omitempty"`
}

// GPU is one physical GPU.
type GPU struct {
	UUID        string `json:"uuid"`
	Name        string `json:"name"`
	File        string `json:"file"`
	MIGSlices   int    `json:"mig_slices"` // 0 unless it is in MIG mode
	Exclusive   bool   `json:"exclusive"`  // its compute mode admits one context, or none
	NearSockets []int  `json:"near_sockets"`
}

// Is tells whether a File= of gres.conf is this GPU.
func (g GPU) Is(file string) bool { return filepath.Base(file) == filepath.Base(g.File) }

// TakeInventory runs the cotenantd in home.
func TakeInventory(ctx context.Context, home, node string) (Inventory, error) {
	ctx, cancel := context.WithTimeout(ctx, inventoryTimeout)
	defer cancel()
	var complaint bytes.Buffer
	cmd := exec.CommandContext(ctx, filepath.Join(home, "cotenantd"), "inventory", "--node="+node)
	cmd.Stderr, cmd.WaitDelay = &complaint, time.Second
	text, err := cmd.Output()
	if err != nil {
		return Inventory{}, fmt.Errorf("read the GPUs: %.400s (%w)", strings.TrimSpace(complaint.String()), err)
	}
	return parseInventory(string(text))
}

// ReadInventory reads the saved output of `cotenantd inventory`.
func ReadInventory(path string) (Inventory, error) {
	text, err := slurm.ReadConfText(path)
	if err != nil {
		return Inventory{}, err
	}
	return parseInventory(text)
}

func parseInventory(text string) (Inventory, error) {
	var inventory Inventory
	if err := json.Unmarshal([]byte(strings.TrimPrefix(text, "\uFEFF")), &inventory); err != nil {
		return Inventory{}, fmt.Errorf("not the output of `cotenantd inventory`: %w", err)
	}
	if len(inventory.GPUs) == 0 {
		return Inventory{}, errors.New("the inventory has no GPU: take it on a node where `nvidia-smi -L` lists one")
	}
	return inventory, nil
}
