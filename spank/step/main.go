// Command step is the plugin's cgo half, built as a shared library. The C half loads it in
// slurmstepd when the agent gives a share job no grant at once, and never calls it in a forked
// child, where Go would deadlock.
package main

// #include <stdlib.h>
// #include "../half.h"
import "C"

import (
	"encoding/json"
	"os"
	"unsafe"

	"cotenant/agent/api"
	"cotenant/agent/share"
)

// restoreEnvironment gives Go what it needs of slurmd's environment. Go reads the process's first
// copy, over which newer releases of slurmstepd have written their title by now. C has a true one.
func restoreEnvironment() {
	for _, name := range []string{"COTENANT_CONFIG", "SLURM_CONF", "SLURM_CONF_SERVER", "PATH", "LD_LIBRARY_PATH"} {
		key := C.CString(name)
		if value := C.getenv(key); value != nil && C.GoString(value) != os.Getenv(name) {
			_ = os.Setenv(name, C.GoString(value)) // it refuses only a malformed name
		}
		C.free(unsafe.Pointer(key))
	}
}

func answer(reply api.Reply) *C.char { return (*C.char)(C.CBytes(reply.Records())) }

//export cotenant_await_grant
func cotenant_await_grant(runDir, node, request *C.char, answered C.int) *C.char { //nolint:revive // C's name
	restoreEnvironment()
	s := step{runDir: C.GoString(runDir), node: C.GoString(node), unanswered: answered == 0, tasksCanWait: true}
	if err := json.Unmarshal([]byte(C.GoString(request)), &s.request); err != nil {
		return answer(api.Reply{Grant: &share.Grant{Refusal: "the plugin cannot read its own request (" + err.Error() + "). Tell your admin."}})
	}
	s.request.Records = false
	if s.request.Op == api.StepEnd {
		return answer(s.awaitScriptEnd())
	}
	return answer(s.await())
}

// cotenant_wait_for_grant is the entry for the first release's C half, which knows only these options.
//
//export cotenant_wait_for_grant
func cotenant_wait_for_grant(request *C.struct_step_request) *C.char { //nolint:revive // C's name
	restoreEnvironment()
	options := share.Options{
		Share:      C.GoString(request.share),
		Mode:       C.GoString(request.mode),
		Limit:      C.GoString(request.limit),
		Grow:       request.grow != 0,
		Interposer: C.GoString(request.interposer),
	}
	return answer(step{
		runDir:  C.GoString(request.run_dir),
		node:    C.GoString(request.node),
		request: api.Request{Op: api.StepStart, JobID: uint32(request.job_id), Batch: request.batch != 0, Options: options},
	}.await())
}

func main() {}
