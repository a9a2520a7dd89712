package emu

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// gpuMajor is reserved for local use, so it is never a real GPU's (195).
const gpuMajor = 120

// capsMajors are the other majors for local use that the kernel does not hand out.
var capsMajors = []int{60, 61, 62, 63, 121, 122, 123, 124, 125, 126, 127}

// harmlessDevices stand in where mknod is not allowed: Slurm wants a character device for each GPU.
var harmlessDevices = []string{"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/ptmx"}

// products maps each built file to its folder in a machine.
var products = map[string]string{
	"libcuda.so.1":            "lib",
	"libnvidia-ml.so.1":       "lib",
	"nvidia-cuda-mps-control": "bin",
	"emuctl":                  "bin",
}

// fillRoot makes the files that the driver has under / on a real node, readable whatever the umask.
func fillRoot(dir string, spec Spec) error {
	for _, folder := range []string{".", "lib", "bin", "dev", "proc", "proc/driver", "proc/driver/nvidia-caps"} {
		path := filepath.Join(dir, folder)
		if err := errors.Join(os.MkdirAll(path, 0o755), os.Chmod(path, 0o755)); err != nil {
			return err
		}
	}
	// Copies, not links: the loader takes two links to one file for one library.
	for name, folder := range products {
		content, err := os.ReadFile(filepath.Join(spec.Products, name))
		if err != nil {
			return fmt.Errorf("the emulated driver is not built (run make): %w", err)
		}
		if err := writeFile(filepath.Join(dir, folder, name), content, 0o755); err != nil {
			return err
		}
	}
	for minor := range spec.GPUs {
		instances := filepath.Join(dir, fmt.Sprintf("proc/driver/nvidia/capabilities/gpu%d/mig", minor))
		if err := errors.Join(makeDevice(deviceFile(dir, minor), minor), os.MkdirAll(instances, 0o755)); err != nil {
			return err
		}
	}
	return errors.Join(
		os.Symlink("libcuda.so.1", filepath.Join(dir, "lib/libcuda.so")),
		writeFile(filepath.Join(dir, "proc/devices"), procDevices(capsMajor(spec.Seed)), 0o644),
		makeMonitor(filepath.Join(dir, "dev/mig-monitor2"), capsMajor(spec.Seed)),
		makeFabric(filepath.Join(dir, "fabric"), spec.Fabric),
		writeFile(filepath.Join(dir, "proc/driver/nvidia-caps/mig-minors"), migMinors(spec.GPUs), 0o644),
	)
}

func writeFile(path string, content []byte, mode os.FileMode) error {
	// A child forked meanwhile would hold the file open, and running it would fail with ETXTBSY.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	if err := os.WriteFile(path, content, mode); err != nil {
		return err
	}
	return os.Chmod(path, mode)
}

func deviceFile(dir string, minor int) string {
	return filepath.Join(dir, "dev", fmt.Sprint("nvidia", minor))
}

func makeNode(path string, major, minor int, mode os.FileMode) error {
	if err := unix.Mknod(path, unix.S_IFCHR, int(unix.Mkdev(uint32(major), uint32(minor)))); err != nil {
		return fmt.Errorf("make %s: %w", path, err)
	}
	// A container's own devices cgroup may let us make the file and then hide it from everybody.
	if errors.Is(unix.Access(path, unix.R_OK|unix.W_OK), unix.EPERM) {
		return cmp.Or(os.Remove(path), error(unix.EPERM))
	}
	return os.Chmod(path, mode)
}

func makeDevice(path string, minor int) error {
	switch err := makeNode(path, gpuMajor, minor, 0o666); {
	case !errors.Is(err, unix.EPERM):
		return err
	case minor >= len(harmlessDevices):
		return fmt.Errorf("without the right to make device files, a machine has at most %d GPUs: ask for fewer, or run as root", len(harmlessDevices))
	}
	return os.Symlink(harmlessDevices[minor], path)
}

// makeMonitor makes the capability to watch a GPU in MIG mode. Without the file, nobody can be denied it.
func makeMonitor(path string, major int) error {
	if err := makeNode(path, major, 2, 0o444); !errors.Is(err, unix.EPERM) {
		return err
	}
	return nil
}

func capsMajor(seed string) int {
	// Seeds that end in consecutive digits, such as node names, get different majors.
	var choice uint32
	if last := len(seed) - 1; last >= 0 {
		choice = crc32.ChecksumIEEE([]byte(seed[:last]))>>1 + uint32(seed[last])
	}
	return capsMajors[choice%uint32(len(capsMajors))]
}

func procDevices(capsMajor int) []byte {
	return fmt.Appendf(nil, "Character devices:\n  1 mem\n%3d nvidia\n%3[1]d nvidiactl\n%3d nvidia-caps\n\nBlock devices:\n  7 loop\n", gpuMajor, capsMajor)
}

// migMinors lists every capability that could exist, as the driver does.
func migMinors(gpus int) []byte {
	const gpuInstances, computeInstances = 15, 8
	table := bytes.NewBufferString("config 1\nmonitor 2\n")
	next := 3
	for gpu := range gpus {
		for gi := range gpuInstances {
			fmt.Fprintf(table, "gpu%d/gi%d/access %d\n", gpu, gi, next)
			for ci := range computeInstances {
				fmt.Fprintf(table, "gpu%d/gi%d/ci%d/access %d\n", gpu, gi, ci, next+1+ci)
			}
			next += 1 + computeInstances
		}
	}
	return table.Bytes()
}
