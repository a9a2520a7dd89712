package config

import (
	"time"

	"cotenant/agent/share"
)

// Guests is what is set aside for guests, and how they are sent away. A policy's key guests says where there are any.
type Guests struct {
	Cores        int           `mapstructure:"cores"` // for each GPU
	HostMemory   Size          `mapstructure:"host_memory"`
	Grace        time.Duration `mapstructure:"grace"`
	StarvedAfter time.Duration `mapstructure:"starved_after"`
}

func guestDefaults() Guests {
	return Guests{Cores: 1, HostMemory: Size(8 * share.GiB), Grace: 3 * time.Second, StarvedAfter: 10 * time.Minute}
}

func (g Guests) validate() []error {
	return []error{
		within("guests.cores", g.Cores, 1, 256),
		within("guests.host_memory", g.HostMemory, Size(64*share.MiB), Size(1024*share.GiB)),
		within("guests.grace", g.Grace, 0, 2*time.Minute),
		within("guests.starved_after", g.StarvedAfter, time.Second, 24*time.Hour),
	}
}

// Room is what is set aside for each GPU's guest.
func (g Guests) Room() share.HostRoom {
	return share.HostRoom{Cores: g.Cores, MiB: int(uint64(g.HostMemory) / share.MiB)}
}
