package preload

import (
	"fmt"
	"strings"

	"cotenant/agent/share"
)

// MountInContainers has Apptainer mount the files that a finished grant names. It uses
// APPTAINER_MOUNT, since users often set APPTAINER_BIND themselves.
func MountInContainers(grant *share.Grant) {
	var mounts []string
	for _, path := range []string{grant.Preload, grant.Env[MeterVariable], grant.Env["CUDA_MPS_PIPE_DIRECTORY"]} {
		if path != "" {
			mounts = append(mounts, fmt.Sprintf("type=bind,src=%s,dst=%[1]s", path))
		}
	}
	if len(mounts) > 0 {
		grant.Defaults = map[string]string{"APPTAINER_MOUNT": strings.Join(mounts, "\n")}
	}
}
