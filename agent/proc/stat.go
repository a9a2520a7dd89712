package proc

import (
	"bytes"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

const (
	ticksPerSecond = 100 // USER_HZ, fixed on Linux
	// maxOpen bounds the files that a Reader keeps. Further processes are only slower to read.
	maxOpen = 512
)

// Stat is what /proc/PID/stat says of a process.
type Stat struct {
	Parent        int
	Zombie        bool
	Seconds       float64 // the CPU time that it has used
	ReapedSeconds float64 // the CPU time of the children that it has waited for
	Started       uint64  // in ticks since boot
	RSS           uint64
}

// ReadStat is false, with zeros, for a process that has gone.
func ReadStat(pid int) (Stat, bool) {
	fd := open(folder(pid)+"/stat", 0)
	if fd < 0 {
		return Stat{}, false
	}
	defer unix.Close(fd)
	return statFrom(fd)
}

func statFrom(fd int) (Stat, bool) {
	var line [1024]byte
	length, _ := unix.Pread(fd, line[:], 0)
	return parseStat(line[:max(length, 0)])
}

func parseStat(line []byte) (Stat, bool) {
	// The numbers are those of proc(5). The second field is a name, which can hold any character.
	const state, parent, user, system, reapedUser, reapedSystem, started, pages = 3, 4, 14, 15, 16, 17, 22, 24
	var fields [pages + 1][]byte
	rest := bytes.TrimSpace(line[bytes.LastIndexByte(line, ')')+1:])
	for i := state; i <= pages; i++ {
		fields[i], rest, _ = bytes.Cut(rest, []byte{' '})
	}
	if len(fields[pages]) == 0 {
		return Stat{}, false
	}
	number := func(field int) uint64 {
		value, _ := strconv.ParseUint(string(fields[field]), 10, 48)
		return value
	}
	return Stat{
		Parent: int(number(parent)), Zombie: string(fields[state]) == "Z", Started: number(started),
		Seconds:       float64(number(user)+number(system)) / ticksPerSecond,
		ReapedSeconds: float64(number(reapedUser)+number(reapedSystem)) / ticksPerSecond,
		RSS:           number(pages) * uint64(os.Getpagesize()),
	}, true
}

// Reader keeps processes' files open from one round to the next, since opening one costs more than
// reading it. The zero value is ready, a nil one keeps nothing, and one goroutine may use it.
type Reader struct {
	current, previous map[int]int // descriptors by pid
}

// Stat is ReadStat.
func (r *Reader) Stat(pid int) (Stat, bool) {
	if r == nil {
		return ReadStat(pid)
	}
	if fd, kept := r.take(pid); kept {
		if stat, alive := statFrom(fd); alive {
			r.keep(pid, fd)
			return stat, true
		}
		unix.Close(fd) // the pid may be another process's by now
	}
	if len(r.current)+len(r.previous) >= maxOpen {
		return ReadStat(pid)
	}
	fd := open(folder(pid)+"/stat", 0)
	if fd < 0 {
		return Stat{}, false
	}
	r.keep(pid, fd)
	return statFrom(fd)
}

func (r *Reader) take(pid int) (fd int, kept bool) {
	fd, kept = r.previous[pid]
	if !kept {
		fd, kept = r.current[pid]
	}
	delete(r.previous, pid)
	delete(r.current, pid)
	return fd, kept
}

func (r *Reader) keep(pid, fd int) {
	if r.current == nil {
		r.current = map[int]int{}
	}
	r.current[pid] = fd
}

// EndRound closes the files that the round did not read.
func (r *Reader) EndRound() {
	for _, fd := range r.previous {
		unix.Close(fd)
	}
	clear(r.previous)
	r.current, r.previous = r.previous, r.current
}

// Close closes every file.
func (r *Reader) Close() {
	r.EndRound()
	r.EndRound()
}
