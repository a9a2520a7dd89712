package emu

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
)

// The defaults of Settings. docs/emulator.md says where each comes from.
const (
	DefaultSwitchCost   = 220 * time.Microsecond
	DefaultContextBytes = 500 << 20
	HopperContextBytes  = 748 << 20 // the default for the H100 and later models
)

// Toggle is a setting that is on or off. Its zero value stands for the default.
type Toggle uint8

// The values of a Toggle.
const (
	On Toggle = iota + 1
	Off
)

// Settings choose the behaviour that differs between GPUs and drivers, or is not known. Zero means the default.
type Settings struct {
	SwitchCost   time.Duration // lost each time that the GPU turns to another context
	ContextBytes uint64        // the GPU memory that a context takes
	ModuleBytes  uint64        // the GPU memory that each loaded module takes
	CopyLock     Toggle        // a pageable copy blocks other threads' launches and queries while it waits
	HostPIDs     Toggle        // a process in a PID namespace of its own is listed by the host's id for it
}

// settings mirrors the struct of core/state.h.
type settings struct {
	SwitchCost                time.Duration
	ContextBytes, ModuleBytes uint64
	CopyLock, HostPIDs        uint32
}

var setters = map[string]func(s *Settings, value string) error{
	"switch": func(s *Settings, value string) (err error) {
		if s.SwitchCost, err = time.ParseDuration(value); err != nil || s.SwitchCost <= 0 {
			return errors.New("give a time above zero, such as 220us")
		}
		return nil
	},
	"context":   func(s *Settings, value string) error { return setSize(&s.ContextBytes, value) },
	"module":    func(s *Settings, value string) error { return setSize(&s.ModuleBytes, value) },
	"copy-lock": func(s *Settings, value string) error { return s.CopyLock.set(value) },
	"host-pids": func(s *Settings, value string) error { return s.HostPIDs.set(value) },
}

// SettingNames lists the keys that ParseSettings knows.
func SettingNames() []string { return slices.Sorted(maps.Keys(setters)) }

// ParseSettings reads assignments such as "switch=220us". Later ones win.
func ParseSettings(assignments []string) (Settings, error) {
	var s Settings
	for _, assignment := range assignments {
		key, value, _ := strings.Cut(strings.ToLower(assignment), "=")
		set, known := setters[strings.ReplaceAll(strings.TrimSpace(key), "_", "-")]
		if !known {
			return s, fmt.Errorf("the emulator has no setting %q: choose from %s", key, strings.Join(SettingNames(), ", "))
		}
		if err := set(&s, strings.TrimSpace(value)); err != nil {
			return s, fmt.Errorf("the emulator's setting %q: %w", assignment, err)
		}
	}
	_, err := s.resolve()
	return s, err
}

func setSize(size *uint64, value string) error {
	bytes, err := units.RAMInBytes(value)
	if err != nil || bytes <= 0 {
		return errors.New("give a size above zero, such as 600M")
	}
	*size = uint64(bytes)
	return nil
}

func (t *Toggle) set(value string) error {
	on, err := strconv.ParseBool(value)
	switch {
	case on || value == "on":
		*t = On
	case err == nil || value == "off":
		*t = Off
	default:
		return errors.New("give on or off")
	}
	return nil
}

func (t Toggle) or(fallback Toggle) uint32 {
	if cmp.Or(t, fallback) == On {
		return 1
	}
	return 0
}

func (s Settings) resolve() (settings, error) {
	r := settings{
		SwitchCost:   cmp.Or(s.SwitchCost, DefaultSwitchCost),
		ContextBytes: cmp.Or(s.ContextBytes, DefaultContextBytes),
		CopyLock:     s.CopyLock.or(On),
		ModuleBytes:  s.ModuleBytes,
		HostPIDs:     s.HostPIDs.or(On),
	}
	switch {
	case r.SwitchCost < 0 || r.SwitchCost > 10*time.Millisecond:
		return r, fmt.Errorf("a switch between contexts cannot take %v: choose up to 10ms", r.SwitchCost)
	case r.ContextBytes < 1<<20 || r.ContextBytes > 4<<30:
		return r, fmt.Errorf("a context cannot take %d bytes: choose 1M to 4G", r.ContextBytes)
	}
	return r, nil
}
