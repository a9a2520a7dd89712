package preload

import (
	"fmt"
	"strconv"
	"strings"

	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
)

// AddVariables completes a grant that its enforcer has finished.
func AddVariables(j *roster.Job, grant *share.Grant) {
	if j.HoldsShare() {
		describeShare(j.Allocation(), grant.Env)
	}
	if j.HoldsShare() && j.Record().Sizing.By.IsImposed() { // Its script counts on what Slurm sets for a whole GPU.
		grant.Env["SLURM_GPUS_ON_NODE"] = "1"
	}
	if grant.Preload == "" && grant.Env[pipeVariable] == "" {
		return
	}
	// Users often set APPTAINER_BIND themselves.
	grant.Defaults = map[string]string{"APPTAINER_MOUNT": mounts(grant.Preload, grant.Env[MeterVariable], grant.Env[pipeVariable])}
	if grant.Preload != "" {
		// AddressSanitizer refuses to start behind a preloaded library. The interposer's own word on
		// that is not heard in a program that defines __asan_default_options.
		grant.Defaults["ASAN_OPTIONS"] = "verify_asan_link_order=0"
	}
}

const pipeVariable = "CUDA_MPS_PIPE_DIRECTORY"

// describeShare is for the job's own scripts. Nothing of ours reads these.
func describeShare(a share.Allocation, env map[string]string) {
	env["COTENANT_MODE"] = string(a.Mode)
	env["COTENANT_SHARE"] = strconv.FormatFloat(a.Share, 'g', 6, 64)
	env["COTENANT_COMPUTE_LIMIT"] = strconv.FormatFloat(a.ComputeLimit, 'g', 6, 64)
	if a.MemoryLimit != nil {
		env["COTENANT_MEMORY_LIMIT_BYTES"] = strconv.FormatUint(*a.MemoryLimit, 10)
	}
}

func mounts(paths ...string) string {
	var lines []string
	for _, path := range paths {
		if path != "" {
			lines = append(lines, fmt.Sprintf("type=bind,src=%s,dst=%[1]s", path))
		}
	}
	return strings.Join(lines, "\n")
}
