package mig

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// An instance's id and UUID follow from its place, so NVML cannot tell ours from one that an admin has made
// where ours was. But the driver keeps a folder in /proc for as long as each instance lives, and the kernel
// remembers that folder's mode. We set the sticky bit, which means nothing there, to mark an instance as ours.
//
// The driver also makes those folders anew when it wakes an idle GPU. So the folder above them gets the mark
// too, and an unmarked instance counts as another's only while that one has it.

// CapabilityDir is where the driver lists the instances of /dev/nvidiaN. driverRoot is / on a real node.
func CapabilityDir(driverRoot string, gpuMinor int) string {
	return filepath.Join(driverRoot, fmt.Sprintf("proc/driver/nvidia/capabilities/gpu%d/mig", gpuMinor))
}

// marks is a CapabilityDir, or empty to do without.
type marks string

func (m marks) of(gpuInstance int) string {
	if m == "" {
		return ""
	}
	return filepath.Join(string(m), fmt.Sprint("gi", gpuInstance))
}

func (m marks) trusted() bool {
	info, err := os.Stat(string(m))
	return err == nil && info.Mode()&fs.ModeSticky != 0
}

// lacks is true only of an instance that is known to have no mark.
func (m marks) lacks(gpuInstance int) bool {
	info, err := os.Stat(m.of(gpuInstance))
	return err == nil && info.Mode()&fs.ModeSticky == 0 && m.trusted()
}

// mark tells whether a folder now has the mark.
func mark(dir string) bool {
	info, err := os.Stat(dir)
	return err == nil && (info.Mode()&fs.ModeSticky != 0 || os.Chmod(dir, info.Mode()|fs.ModeSticky) == nil)
}
