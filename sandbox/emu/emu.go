// Package emu makes machines with emulated NVIDIA GPUs. A machine is a folder, which stands for
// the root of a GPU node. Programs reach it only through NVIDIA's own interfaces: the libraries in
// LibDir and the MPS daemon in BinDir. The methods here are for tests, never for shipped code.
package emu

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Machine is one emulated node's GPUs and driver.
type Machine struct {
	dir      string
	gpus     []GPU
	settings settings
}

// GPU is one physical GPU.
type GPU struct {
	UUID        string
	Minor       int
	Index       int // NVML's, and CUDA's order
	DeviceFile  string
	MIG         bool
	MemoryBytes uint64
}

// Instance is a MIG GPU instance.
type Instance struct {
	GPU         string // the parent's UUID
	Minor       int    // the parent's
	ID          int
	Profile     string
	Start, Size int      // in memory slices
	UUIDs       []string // of its compute instances
}

// Usage is the true GPU use of one context, which for most programs is one process.
type Usage struct {
	PID     int
	GPU     string // UUID
	Live    bool
	Kernels int           // finished, not counting those of length 0
	Busy    time.Duration // time during which one of its kernels ran
	Work    time.Duration // what that would have taken on the whole GPU
	Spin    time.Duration // the part of Busy in which a collective kernel waited for other ranks
	At      time.Duration // when this was read, since the machine was created
}

// Create makes a machine in dir, and opens dir to all users. The folders above it must be open too.
func Create(dir string, spec Spec) (*Machine, error) {
	config, err := spec.config()
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(filepath.Join(dir, "state")); err == nil {
		return nil, fmt.Errorf("%s already holds a machine: remove it or choose another folder", dir)
	}
	if err := fillRoot(dir, spec); err != nil {
		return nil, fmt.Errorf("create a machine in %s: %w", dir, err)
	}
	description, err := binary.Append(nil, binary.NativeEndian, config)
	if err != nil {
		return nil, err
	}
	if _, err := (&Machine{dir: dir}).control(bytes.NewReader(description), "boot"); err != nil {
		return nil, err
	}
	return Open(dir)
}

// Open finds the machine that Create made in dir.
func Open(dir string) (*Machine, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	file, err := os.Open(filepath.Join(dir, "state"))
	if err != nil {
		return nil, fmt.Errorf("no emulated machine in %s: %w", dir, err)
	}
	defer file.Close()
	var header struct {
		Size   uint64
		Config config
	}
	if err := binary.Read(file, binary.NativeEndian, &header); err != nil {
		return nil, fmt.Errorf("read %s: %w", file.Name(), err)
	}
	if header.Config.GPUCount > maxGPUs {
		return nil, fmt.Errorf("%s is damaged: create the machine again", file.Name())
	}
	machine := &Machine{dir: dir, settings: header.Config.Settings}
	for minor, gpu := range header.Config.GPUs[:header.Config.GPUCount] {
		machine.gpus = append(machine.gpus, GPU{
			UUID:        unix.ByteSliceToString(gpu.UUID[:]),
			Minor:       minor,
			Index:       int(gpu.Index),
			DeviceFile:  deviceFile(dir, minor),
			MIG:         gpu.MIG != 0,
			MemoryBytes: uint64(header.Config.MemoryMiB) << 20,
		})
	}
	return machine, nil
}

// Dir is the driver's root: what / is on a real node.
func (m *Machine) Dir() string { return m.dir }

// LibDir is the folder for LD_LIBRARY_PATH.
func (m *Machine) LibDir() string { return filepath.Join(m.dir, "lib") }

// BinDir holds nvidia-cuda-mps-control.
func (m *Machine) BinDir() string { return filepath.Join(m.dir, "bin") }

// NVMLPath is the library to give go-nvml. One process can use one machine's NVML at a time.
func (m *Machine) NVMLPath() string { return filepath.Join(m.LibDir(), "libnvidia-ml.so.1") }

// GPUs lists the GPUs by minor.
func (m *Machine) GPUs() []GPU { return m.gpus }

// ContextBytes is the GPU memory that each context takes.
func (m *Machine) ContextBytes() uint64 { return m.settings.ContextBytes }

// SwitchCost is the time that the GPU loses each time that it turns to another context.
func (m *Machine) SwitchCost() time.Duration { return m.settings.SwitchCost }

// Instances lists the MIG instances that exist now.
func (m *Machine) Instances() ([]Instance, error) { return list[Instance](m, "instances") }

// Usage lists the last 8192 contexts, those of ended processes too, oldest first.
func (m *Machine) Usage() ([]Usage, error) { return list[Usage](m, "usage") }

func list[T any](m *Machine, what string) ([]T, error) {
	output, err := m.control(nil, what)
	if err != nil {
		return nil, err
	}
	var items []T
	if err := json.Unmarshal(output, &items); err != nil {
		return nil, fmt.Errorf("read the machine's %s: %w", what, err)
	}
	return items, nil
}

// control runs emuctl, which shares its code with the libraries, so that this package needs no cgo.
func (m *Machine) control(input io.Reader, arguments ...any) ([]byte, error) {
	command := exec.Command(filepath.Join(m.BinDir(), "emuctl"))
	for _, argument := range arguments {
		command.Args = append(command.Args, fmt.Sprint(argument))
	}
	var complaint bytes.Buffer
	command.Stdin, command.Stderr = input, &complaint
	output, err := command.Output()
	if err != nil {
		return nil, fmt.Errorf("%v on the machine in %s: %w: %s", arguments[0], m.dir, err, bytes.TrimSpace(complaint.Bytes()))
	}
	return output, nil
}
