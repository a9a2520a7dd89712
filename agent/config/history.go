package config

import (
	"fmt"
	"net"
	"strconv"
	"time"

	"cotenant/agent/share"
)

const day = 24 * time.Hour

// History is how runs are kept, and where they are sent.
type History struct {
	Accounting Accounting `mapstructure:"accounting"`
	Retention  Retention  `mapstructure:"retention"`
	Metrics    Metrics    `mapstructure:"metrics"`
}

// The values of accounting.delivery.
const (
	DeliveryDirect = "direct"
	DeliveryPull   = "pull"
	DeliveryNone   = "none"
)

// Accounting is how summaries reach slurmdbd.
type Accounting struct {
	Delivery    string        `mapstructure:"delivery"`
	Field       string        `mapstructure:"field"`
	GiveUpAfter time.Duration `mapstructure:"give_up_after"`
}

// Retention is how long the node's database keeps things.
type Retention struct {
	Samples time.Duration `mapstructure:"samples"`
	Rollups time.Duration `mapstructure:"rollups"`
	Runs    time.Duration `mapstructure:"runs"`
	MaxSize Size          `mapstructure:"max_size"`
}

// Metrics is the Prometheus endpoint.
type Metrics struct {
	Listen    string        `mapstructure:"listen"` // empty for none
	IdleAfter time.Duration `mapstructure:"idle_after"`
	NameJobs  bool          `mapstructure:"name_jobs"`
}

func historyDefaults() History {
	return History{
		Accounting: Accounting{Delivery: DeliveryDirect, Field: "AdminComment", GiveUpAfter: 30 * day},
		Retention:  Retention{Samples: time.Hour, Rollups: 7 * day, Runs: 400 * day, MaxSize: Size(share.GiB)},
		Metrics:    Metrics{IdleAfter: 15 * time.Minute},
	}
}

func (h *History) validate() []error {
	return []error{
		oneOf("accounting.delivery", &h.Accounting.Delivery, DeliveryDirect, DeliveryPull, DeliveryNone),
		oneOf("accounting.field", &h.Accounting.Field, "AdminComment", "SystemComment", "Comment"),
		atLeast("accounting.give_up_after", h.Accounting.GiveUpAfter, time.Hour),
		atLeast("retention.runs", h.Retention.Runs, time.Hour),
		atLeast("retention.max_size", h.Retention.MaxSize, Size(16*share.MiB)),
		atLeast("metrics.idle_after", h.Metrics.IdleAfter, time.Second),
		listenAddress("metrics.listen", h.Metrics.Listen),
	}
}

func atLeast[T time.Duration | Size](key string, value, least T) error {
	if value < least {
		return fmt.Errorf("%s: %v must be at least %v", key, value, least)
	}
	return nil
}

func listenAddress(key, address string) error {
	if address == "" {
		return nil
	}
	_, port, _ := net.SplitHostPort(address)
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return fmt.Errorf("%s: %.60q is not an address and a port: write it as in 127.0.0.1:9489, or leave it empty", key, address)
	}
	return nil
}
