// Package loop holds what the agent's goroutines use to sleep, to wake each other and to be waited for.
package loop

import (
	"context"
	"sync"
	"time"
)

// Signal wakes one loop.
type Signal chan struct{}

// NewSignal returns a signal that is not raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Wait returns when the signal is raised or the time is up, and is false if ctx has ended.
func (s Signal) Wait(ctx context.Context, longest time.Duration) bool {
	select {
	case <-s:
	case <-time.After(longest):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Pause sleeps, and is false if ctx has ended.
func Pause(ctx context.Context, length time.Duration) bool { return Signal(nil).Wait(ctx, length) }

// Group counts goroutines. Unlike a sync.WaitGroup, it may be added to while it is waited for, as
// happens when a request arrives during a shutdown. The zero value is ready.
type Group struct {
	mu      sync.Mutex
	running int
	idle    chan struct{} // is made by Wait, and closed when running falls to 0
}

// Go runs task in a new goroutine.
func (g *Group) Go(task func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.running++
	go func() {
		defer g.done()
		task()
	}()
}

func (g *Group) done() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.running--
	if g.running == 0 && g.idle != nil {
		close(g.idle)
		g.idle = nil
	}
}

// Wait returns once no task is running.
func (g *Group) Wait() {
	g.mu.Lock()
	if g.running > 0 && g.idle == nil {
		g.idle = make(chan struct{})
	}
	idle := g.idle
	g.mu.Unlock()
	if idle != nil {
		<-idle
	}
}
