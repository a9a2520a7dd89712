package slurm

import "golang.org/x/sys/unix"

var deletingCalls = []uint32{unix.SYS_UNLINK, unix.SYS_UNLINKAT, unix.SYS_RMDIR}
