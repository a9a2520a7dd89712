package api

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Limits that keep one user from starving the agent.
const (
	maxRequestBytes = 64 << 10
	maxCallsPerUser = 16
	transferTimeout = 5 * time.Second
	acceptPause     = 50 * time.Millisecond
)

// Caller is who made a request, according to the kernel.
type Caller struct {
	UID, PID int
	// Trusted callers are root and the agent's own user: Slurm's daemons and the admin.
	Trusted bool
}

// Handler answers one request.
type Handler func(ctx context.Context, caller Caller, request Request) (Reply, error)

// Listen replaces the socket. The caller must hold the run directory's lock.
func Listen(socket string) (*net.UnixListener, error) {
	if err := os.Remove(socket); err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket, Net: "unix"})
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(socket, 0o666); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// Serve answers requests until ctx ends, then waits for those in progress.
func Serve(ctx context.Context, listener *net.UnixListener, handle Handler) {
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	s := server{handle: handle, calls: map[int]int{}}
	var inProgress sync.WaitGroup
	defer inProgress.Wait()
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors: let some calls finish
			time.Sleep(acceptPause)
			continue
		}
		inProgress.Go(func() { s.serve(ctx, conn) })
	}
}

type server struct {
	handle Handler

	mu    sync.Mutex
	calls map[int]int // the number of calls in progress, by uid
}

func (s *server) serve(ctx context.Context, conn *net.UnixConn) {
	defer conn.Close()
	caller, err := identify(conn)
	if err != nil {
		return
	}
	calls := s.count(caller.UID, +1)
	defer s.count(caller.UID, -1)

	var request Request
	var reply Reply
	if calls > maxCallsPerUser && !caller.Trusted {
		err = fmt.Errorf("you have more than %d calls to the agent in progress: try again", maxCallsPerUser)
	} else if request, err = readRequest(caller, conn); err == nil {
		reply, err = s.handle(ctx, caller, request)
	}
	if err != nil && ctx.Err() != nil {
		return // cut short by a shutdown: no reply makes the plugin ask the next agent
	}
	if err != nil {
		reply = Reply{Error: err.Error()}
	}
	_ = conn.SetWriteDeadline(time.Now().Add(transferTimeout))
	if request.Records {
		_, _ = conn.Write(reply.Records()) // the caller may have gone
	} else if json.NewEncoder(conn).Encode(reply) == nil && reply.Runs != nil {
		_, _ = conn.Write(reply.Runs.Packed)
	}
}

func readRequest(caller Caller, conn *net.UnixConn) (Request, error) {
	_ = conn.SetReadDeadline(time.Now().Add(transferTimeout))
	var request Request
	if err := json.NewDecoder(io.LimitReader(conn, maxRequestBytes)).Decode(&request); err != nil {
		return Request{}, fmt.Errorf("a request is one JSON object of at most %d bytes: %w", maxRequestBytes, err)
	}
	if !caller.Trusted && !slices.Contains([]Op{Status, Runs, OwnGrant}, request.Op) {
		return Request{}, fmt.Errorf("only Slurm's daemons may ask for %.40q", request.Op)
	}
	return request, nil
}

func (s *server) count(uid, change int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls[uid] += change
	return s.calls[uid]
}

func identify(conn *net.UnixConn) (Caller, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return Caller{}, err
	}
	var peer *unix.Ucred
	var peerErr error
	err = raw.Control(func(fd uintptr) {
		peer, peerErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	if err = errors.Join(err, peerErr); err != nil {
		return Caller{}, err
	}
	uid := int(peer.Uid)
	return Caller{UID: uid, PID: int(peer.Pid), Trusted: uid == 0 || uid == os.Geteuid()}, nil
}
