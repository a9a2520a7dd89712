package meter

import (
	"encoding/binary"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// GaveUp is Reading.GaveUp for a program that is not the agent. It changes nothing, and is false if the page cannot be read.
func GaveUp(path string) bool {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	var word [8]byte
	_, err = file.ReadAt(word[:], int64(unsafe.Offsetof(layout{}.stoppedProcesses)))
	return err == nil && binary.NativeEndian.Uint64(word[:]) > 0
}
