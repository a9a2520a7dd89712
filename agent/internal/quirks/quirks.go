// Package quirks knows the releases of NVIDIA's driver that cotenant cannot rely on.
package quirks

import "fmt"

// ProcessLists says why NVML's lists of processes must not be read on a driver, or returns nil. The first
// releases of 535 changed the size of an entry under the same name, and write past the caller's buffer.
func ProcessLists(version string) error {
	var branch, release int
	if _, err := fmt.Sscanf(version, "%d.%d", &branch, &release); err == nil && branch == 535 && release < 104 {
		return fmt.Errorf("driver %s garbles its list of GPU processes, so memory cannot be watched: install 535.104 or later", version)
	}
	return nil
}
