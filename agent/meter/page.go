// Package meter is the agent's side of the page that it shares with a job's interposer.
//
// The job's user can write to the page and truncate it. Nothing here waits for the job, indexes by
// what the job wrote, or dies of a page that has gone: the worst that a job can do is misreport itself.
package meter

import (
	"errors"
	"fmt"
	"math"
	"os"
	"runtime/debug"
	"strings"
	"sync"
	"time"
	"unicode"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ErrDamaged means that the job truncated or overwrote its page.
var ErrDamaged = errors.New("the job has damaged its meter page")

// Settings tell the interposer what to enforce.
type Settings struct {
	MemoryLimit  uint64 // bytes that the job may allocate in all; 0 is no cap
	ContextBytes uint64 // charged for each process with a context beyond the first
	// TerminateOnSignal makes a process that SIGTERM or SIGINT would kill wait for Acknowledge first.
	TerminateOnSignal bool
	Hint              string // ends the out-of-memory line; cut at 255 bytes

	// GPUUUID names the GPU for which NVML shows the job its share. Without it, that is every GPU.
	GPUUUID string
	// Overdraft is how far past its limit the driver's own use may take the job before its launches fail. 0 is any distance.
	Overdraft uint64
	// MeasuresOnRequest promises that a Bell's WatchRequests leads to Measure. A new context waits for that.
	MeasuresOnRequest bool
	// ThreadCap is the job's part of the GPU's threads under MPS, which its processes then have to share. 0 is none.
	ThreadCap float64

	// Cards are the UUIDs of the GPUs of a job that is a guest, or may have one: see Meet.
	Cards [Cards]string
	// Guest makes the job's launches wait whenever it has no Order.
	Guest bool
	// Headroom is the free memory under which an owner waits for its guest to go.
	Headroom uint64
}

// Page is one job's page. It is safe for concurrent use.
type Page struct {
	path     string
	settings Settings

	mu     sync.Mutex
	file   *os.File
	memory []byte // nil once closed
	busy   time.Duration
}

const pageSize = int(unsafe.Sizeof(layout{}))

// Create makes a blank page that only uid can use, in place of any file at path.
// The folder must be writable by the agent alone. The caller removes the file when the job ends.
func Create(path string, uid int, s Settings) (*Page, error) {
	// It gets its name last, or an agent killed meanwhile would take up a page that the job cannot open.
	draft := path + ".new"
	if err := os.Remove(draft); err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, fmt.Errorf("replace the meter page: %w", err)
	}
	page, err := open(draft, os.O_CREATE|os.O_EXCL, s)
	if err != nil {
		return nil, err
	}
	if err := page.file.Chown(uid, -1); err != nil {
		return nil, errors.Join(fmt.Errorf("give the meter page to its user: %w", err), page.Close(), os.Remove(draft))
	}
	if err := os.Rename(draft, path); err != nil {
		return nil, errors.Join(err, page.Close(), os.Remove(draft))
	}
	page.path = path
	return page, nil
}

// Open takes up a page after the agent's restart, keeping its counts.
func Open(path string, s Settings) (*Page, error) { return open(path, 0, s) }

func open(path string, flags int, s Settings) (*Page, error) {
	// Without O_NONBLOCK, a lease taken by the file's owner would hold up the open.
	file, err := os.OpenFile(path, flags|os.O_RDWR|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0o600)
	if err != nil {
		return nil, fmt.Errorf("open the meter page: %w", err)
	}
	memory, err := unix.Mmap(int(file.Fd()), 0, pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("map %s: %w", path, err), file.Close())
	}
	page := &Page{path: path, settings: s, file: file, memory: memory}
	if err := page.restore(); err != nil {
		return nil, errors.Join(err, page.Close())
	}
	return page, nil
}

// restore gives the file its length and its settings. Allocating its blocks now means that a
// full file system cannot kill the job later.
func (p *Page) restore() error {
	err := unix.Fallocate(int(p.file.Fd()), 0, 0, int64(pageSize))
	if errors.Is(err, unix.EOPNOTSUPP) {
		err = p.file.Truncate(int64(pageSize))
	}
	if err != nil {
		return fmt.Errorf("size %s: %w", p.path, err)
	}
	return p.access(p.settings.write)
}

func (s Settings) write(l *layout) {
	l.memoryLimit.Store(s.MemoryLimit)
	l.contextBytes.Store(s.ContextBytes)
	l.terminateOnSignal.Store(flag(s.TerminateOnSignal))
	l.measuresOnRequest.Store(flag(s.MeasuresOnRequest))
	l.overdraft.Store(s.Overdraft)
	l.threadPermille.Store(uint64(math.Round(s.ThreadCap * 1000)))
	var uuid [uuidBytes]byte
	copy(uuid[:uuidBytes-1], s.GPUUUID)
	l.gpuUUID = uuid
	line := strings.Join(strings.FieldsFunc(s.Hint, unicode.IsControl), " ")
	var hint [hintBytes]byte
	copy(hint[:], strings.ToValidUTF8(line[:min(len(line), hintBytes-1)], ""))
	l.hint = hint
	s.writeLending(l)
	l.magic.Store(pageMagic)
}

func flag(set bool) uint64 {
	if set {
		return 1
	}
	return 0
}

// access is the only way to the shared memory. It turns the SIGBUS of a truncated file into an error.
func (p *Page) access(use func(*layout)) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.memory == nil {
		return fmt.Errorf("%s: %w", p.path, os.ErrClosed)
	}
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		problem := recover()
		if _, isFault := problem.(interface{ Addr() uintptr }); isFault {
			err = fmt.Errorf("%s: %w", p.path, ErrDamaged)
		} else if problem != nil {
			panic(problem)
		}
	}()
	use((*layout)(unsafe.Pointer(&p.memory[0])))
	return nil
}

// Path is the value for COTENANT_METER.
func (p *Page) Path() string { return p.path }

// Close lets go of the page. The file stays, and the job keeps its memory cap.
func (p *Page) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.memory == nil {
		return nil
	}
	memory := p.memory
	p.memory = nil
	return errors.Join(unix.Munmap(memory), p.file.Close())
}

// owner asks the kernel who holds a slot. The pid is in our namespace, and is 0 if it has none there.
func (p *Page) owner(index int) (pid int, live bool) {
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(index), Len: 1}
	if err := unix.FcntlFlock(p.file.Fd(), unix.F_GETLK, &lock); err != nil || lock.Type == unix.F_UNLCK {
		return 0, false
	}
	return max(int(lock.Pid), 0), true
}

// Dying lists the processes that wait for Acknowledge before they die of a signal.
// It makes no system call unless there are some. The pids come from the kernel, not from the page.
func (p *Page) Dying() []int {
	var pids []int
	p.eachDying(func(pid int, _ *slot) { pids = append(pids, pid) })
	return pids
}

// Acknowledge lets a process that Dying listed go on and die.
func (p *Page) Acknowledge(pid int) {
	p.eachDying(func(owner int, s *slot) {
		if owner == pid {
			s.dying.Store(acknowledged)
		}
	})
}

func (p *Page) eachDying(visit func(pid int, s *slot)) {
	// Read reports a damaged page.
	_ = p.access(func(l *layout) {
		for i := range l.slotsInUse() {
			s := &l.slots[i]
			if s.dying.Load() != dying {
				continue
			}
			if pid, live := p.owner(i); !live {
				s.dying.CompareAndSwap(dying, 0)
			} else if pid > 0 {
				visit(pid, s)
			}
		}
	})
}
