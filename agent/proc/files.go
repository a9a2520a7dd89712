// Package proc reads the few files of /proc and the cgroup tree that are read for every job at
// every sample. Package os and the procfs library, which serve everywhere else, make several
// system calls more for each file, and took more than the agent's whole budget of CPU.
//
// Processes and cgroups go at any moment, so a file that cannot be read is empty.
package proc

import (
	"bytes"
	"strconv"

	"golang.org/x/sys/unix"
)

// pageSize is how much the kernel formats of such a file at a time.
const pageSize = 4096

func open(path string, flags int) int {
	for {
		if fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|flags, 0); err != unix.EINTR { //nolint:errorlint // a bare errno
			return fd
		}
	}
}

// Numbers returns the whole numbers in a file, such as cgroup.procs.
func Numbers(path string) []int {
	fd := open(path, 0)
	if fd < 0 {
		return nil
	}
	defer unix.Close(fd)
	var page [pageSize]byte
	var text []byte
	for {
		length, _ := unix.Read(fd, page[:])
		text = append(text, page[:max(length, 0)]...)
		if length < pageSize/2 { // the kernel stops short of a page's end, but only by a line
			break
		}
	}
	var numbers []int
	for word := range bytes.FieldsSeq(text) {
		if number, err := strconv.Atoi(string(word)); err == nil {
			numbers = append(numbers, number)
		}
	}
	return numbers
}

// Threads lists a process's threads.
func Threads(pid int) []int {
	fd := open(folder(pid)+"/task", unix.O_DIRECTORY)
	if fd < 0 {
		return nil
	}
	defer unix.Close(fd)
	var page [pageSize]byte
	var threads []int
	for {
		length, _ := unix.ReadDirent(fd, page[:])
		if length <= 0 {
			return threads
		}
		_, _, names := unix.ParseDirent(page[:length], -1, nil)
		for _, name := range names {
			if thread, err := strconv.Atoi(name); err == nil {
				threads = append(threads, thread)
			}
		}
	}
}

// Waited returns the nanoseconds that a thread has waited for a CPU. It is false if the kernel keeps no count.
func Waited(pid, thread int) (uint64, bool) {
	if counts := Numbers(folder(pid) + "/task/" + strconv.Itoa(thread) + "/schedstat"); len(counts) >= 2 {
		return uint64(counts[1]), true
	}
	return 0, false
}

func folder(pid int) string { return "/proc/" + strconv.Itoa(pid) }
