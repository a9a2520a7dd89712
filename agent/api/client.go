package api

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
)

// ErrDown marks a call that the agent did not answer, as opposed to one that it refused.
var ErrDown = errors.New("the agent does not answer")

// Socket is where the agent with this run directory listens.
func Socket(runDir string) string { return filepath.Join(runDir, "agent.sock") }

// Call sends one request and waits for the reply until ctx ends.
func Call(ctx context.Context, socket string, request Request) (Reply, error) {
	var reply Reply
	if err := exchange(ctx, socket, request, &reply); err != nil {
		return Reply{}, fmt.Errorf("%w: %w", ErrDown, err)
	}
	if reply.Error != "" {
		return Reply{}, errors.New(reply.Error)
	}
	return reply, nil
}

func exchange(ctx context.Context, socket string, request Request, reply *Reply) error {
	var dialer net.Dialer
	conn, err := dialer.DialContext(ctx, "unix", socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := json.NewEncoder(conn).Encode(request); err != nil {
		return err
	}
	decoder := json.NewDecoder(conn)
	if err := decoder.Decode(reply); err != nil || reply.Runs == nil || reply.Runs.PackedBytes <= 0 {
		return err
	}
	rest := make([]byte, len("\n")+reply.Runs.PackedBytes)
	_, err = io.ReadFull(io.MultiReader(decoder.Buffered(), conn), rest)
	reply.Runs.Packed = rest[len("\n"):]
	return err
}
