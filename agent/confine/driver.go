package confine

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// capabilities are the driver's MIG capability devices.
type capabilities struct {
	major  int
	minors map[string]int // by name, such as gpu0/gi1/ci0/access
}

func readCapabilities(driverRoot string) (capabilities, error) {
	devices, err := os.ReadFile(filepath.Join(driverRoot, "proc/devices"))
	if err != nil {
		return capabilities{}, fmt.Errorf("list the kernel's devices: %w", err)
	}
	minors, err := os.ReadFile(filepath.Join(driverRoot, "proc/driver/nvidia-caps/mig-minors"))
	if err != nil {
		return capabilities{}, fmt.Errorf("list MIG capabilities (is NVIDIA's driver loaded?): %w", err)
	}
	return parseCapabilities(string(devices), string(minors))
}

func parseCapabilities(devices, minors string) (capabilities, error) {
	caps := capabilities{minors: map[string]int{}}
	for line := range strings.Lines(devices) {
		if fields := strings.Fields(line); len(fields) == 2 && fields[1] == "nvidia-caps" {
			caps.major, _ = strconv.Atoi(fields[0])
		}
	}
	if caps.major <= 0 || caps.major >= 1<<12 {
		return capabilities{}, errors.New("/proc/devices has no number for nvidia-caps: load NVIDIA's driver")
	}
	for line := range strings.Lines(minors) {
		fields := strings.Fields(line)
		if len(fields) == 0 {
			continue
		}
		minor, err := strconv.ParseUint(fields[len(fields)-1], 10, 20)
		if err != nil || len(fields) != 2 {
			return capabilities{}, fmt.Errorf("mig-minors has the line %q where a name and a minor number belong", line)
		}
		caps.minors[fields[0]] = int(minor)
	}
	return caps, nil
}

// guarded lists, in order, every instance that these GPUs could ever have, the capability to
// reconfigure MIG, and if asked the one to watch all instances.
func (c capabilities) guarded(gpuMinors []int, monitor bool) ([]int, error) {
	var guarded []int
	for _, gpu := range gpuMinors {
		before, prefix := len(guarded), fmt.Sprintf("gpu%d/", gpu)
		for name, minor := range c.minors {
			if strings.HasPrefix(name, prefix) {
				guarded = append(guarded, minor)
			}
		}
		if len(guarded) == before {
			return nil, fmt.Errorf("the driver lists no MIG capabilities for /dev/nvidia%d", gpu)
		}
	}
	for name, denied := range map[string]bool{"config": true, "monitor": monitor} {
		if minor, ok := c.minors[name]; ok && denied && len(gpuMinors) > 0 {
			guarded = append(guarded, minor)
		}
	}
	slices.Sort(guarded)
	return slices.Compact(guarded), nil
}

// rule is a device in the words of cgroup v1.
func (c capabilities) rule(minor int) string { return fmt.Sprintf("c %d:%d rwm\n", c.major, minor) }

func (c *Confiner) nodePath(minor int) string {
	return filepath.Join(c.config.DriverRoot, "dev/nvidia-caps", "nvidia-cap"+strconv.Itoa(minor))
}

// makeNode creates what nvidia-modprobe would: a node that all may read, since the cgroup decides.
func (c *Confiner) makeNode(minor int) error {
	const mode = 0o444
	path, device := c.nodePath(minor), unix.Mkdev(uint32(c.caps.major), uint32(minor))
	var existing unix.Stat_t
	// A job may be opening it, so one that is right must not be made again.
	if unix.Lstat(path, &existing) == nil &&
		(existing.Mode == unix.S_IFCHR|mode && existing.Rdev == device || existing.Mode == unix.S_IFREG|mode && c.plainFiles) {
		return nil
	}
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.Chmod(filepath.Dir(path), 0o755), removeIfThere(path)); err != nil {
		return err
	}
	err := unix.Mknod(path, unix.S_IFCHR|mode, int(device))
	if errors.Is(err, fs.ErrPermission) {
		c.plainFiles = true
		err = os.WriteFile(path, nil, mode)
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("create %s: %w", path, err)
	}
	return os.Chmod(path, mode) // whatever the umask
}

func removeIfThere(path string) error { return ignoreMissing(os.Remove(path)) }

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) { // a cgroup that went while open
		return nil
	}
	return err
}
