package mps

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
)

const maxLogRead = 1 << 20

// Driver 535 writes "Client process 41", and 580 "Client {PID: 41, Context: 1}".
var faultingClient = regexp.MustCompile(`Client (?:process |\{PID: )(\d+).* encountered a fatal GPU error`)

// Fault is a fatal GPU error, which ends the GPU work of every client of the server.
type Fault struct {
	Clients []int // those that the server's log names
}

func (d *Daemon) serverLog() string { return filepath.Join(d.logDir(), "server.log") }

// NewFault reads what the server has logged since the last call. The log is the only sign that
// every driver gives: 535 has no get_server_status.
func (d *Daemon) NewFault() (Fault, bool) {
	if info, err := os.Lstat(d.serverLog()); err != nil || info.Size() <= d.logOffset {
		return Fault{}, false
	}
	// The user owns the log's folder, and may have put a link or a pipe there.
	log, err := os.OpenFile(d.serverLog(), os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return Fault{}, false
	}
	defer log.Close()
	if info, err := log.Stat(); err != nil || !info.Mode().IsRegular() {
		return Fault{}, false
	}
	text, _ := io.ReadAll(io.NewSectionReader(log, d.logOffset, maxLogRead))
	d.logOffset += int64(len(text))
	return parseFault(string(text))
}

func parseFault(log string) (Fault, bool) {
	var fault Fault
	for _, match := range faultingClient.FindAllStringSubmatch(log, -1) {
		if pid, err := strconv.Atoi(match[1]); err == nil {
			fault.Clients = append(fault.Clients, pid)
		}
	}
	return fault, strings.Contains(log, "fatal GPU error")
}

// ReplaceFaulted ends the servers that are faulted; the daemon starts a new one for its next
// client. A faulted server would refuse new clients until every old one had exited. On a driver
// that cannot give a server's state, logged decides.
func (d *Daemon) ReplaceFaulted(ctx context.Context, logged bool) error {
	servers, err := d.servers(ctx)
	for _, server := range servers {
		status, err := d.command(ctx, "get_server_status %d", server)
		if err == nil && (strings.Contains(status, "FAULT") || logged && strings.HasPrefix(status, "Unknown command")) {
			_, err = d.command(ctx, "shutdown_server %d -f", server)
		}
		if err != nil {
			return err
		}
	}
	return err
}
