//go:build !amd64

package slurm

import "golang.org/x/sys/unix"

// Newer architectures have only the one call.
var deletingCalls = []uint32{unix.SYS_UNLINKAT}
