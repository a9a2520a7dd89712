package meter

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Bell hears a job touch its page's file, which saves polling. A job does that on falling idle while
// others wait for it, and when it waits to die. A nil Bell hears nothing.
type Bell struct {
	fd   int
	file *os.File
}

// NewBell calls ring when a watched page is touched, with at least rest between calls however often jobs ring.
func NewBell(rest time.Duration, ring func()) (*Bell, error) {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("watch jobs' meters (see fs.inotify.max_user_instances): %w", err)
	}
	b := &Bell{fd: fd, file: os.NewFile(uintptr(fd), "inotify")}
	go func() {
		events := make([]byte, 4096)
		for rung := (time.Time{}); ; rung = time.Now() {
			if _, err := b.file.Read(events); err != nil {
				return
			}
			time.Sleep(rest - time.Since(rung))
			ring()
		}
	}()
	return b, nil
}

// Watch lasts until Forget is given its result, or the page is closed and its file removed.
func (b *Bell) Watch(page *Page) (int, error) { return b.watch(page, unix.IN_ATTRIB) }

// WatchRequests is like Watch, but hears only a process that asks to be measured.
func (b *Bell) WatchRequests(page *Page) (int, error) { return b.watch(page, unix.IN_ACCESS) }

func (b *Bell) watch(page *Page, events uint32) (int, error) {
	if b == nil {
		return -1, nil
	}
	watch, err := unix.InotifyAddWatch(b.fd, page.path, events)
	if err != nil {
		return -1, fmt.Errorf("watch %s: %w", page.path, err)
	}
	return watch, nil
}

// Forget ends a watch.
func (b *Bell) Forget(watch int) {
	if b != nil && watch >= 0 {
		_, _ = unix.InotifyRmWatch(b.fd, uint32(watch)) // it may have gone with its file
	}
}

// Close ends all watches.
func (b *Bell) Close() {
	if b != nil {
		b.file.Close()
	}
}
