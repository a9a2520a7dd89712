package config

import (
	"fmt"
	"time"

	"cotenant/agent/config/site"
	"cotenant/agent/pack/speed"
)

// Pack is how the co-scheduler sizes and steers jobs.
type Pack struct {
	Dir        string        `mapstructure:"dir"`
	History    time.Duration `mapstructure:"history"`
	Refresh    time.Duration `mapstructure:"refresh"`
	SpeedModel string        `mapstructure:"speed_model"`
	Refine     bool          `mapstructure:"refine"`

	Steer    bool          `mapstructure:"steer"`
	Hold     time.Duration `mapstructure:"hold"`
	SteerFor time.Duration `mapstructure:"steer_for"`
	MaxCalls int           `mapstructure:"max_calls"`
}

func packDefaults() Pack {
	return Pack{
		Dir: "/var/lib/cotenant-pack", History: 30 * day, Refresh: 30 * time.Second, Refine: true,
		Steer: true, Hold: 3 * time.Second, SteerFor: 10 * time.Second, MaxCalls: 20,
	}
}

func (p *Pack) validate() []error {
	_, modelErr := p.Model()
	return []error{
		absolute("pack.dir", p.Dir),
		within("pack.history", p.History, time.Hour, 400*day),
		within("pack.refresh", p.Refresh, time.Second, time.Hour),
		within("pack.hold", p.Hold, 2*time.Second, time.Minute),
		within("pack.steer_for", p.SteerFor, 2*time.Second, 10*time.Minute),
		within("pack.max_calls", p.MaxCalls, 2, 1000),
		modelErr,
	}
}

// Model is the site's speed model, or the one that ships.
func (p Pack) Model() (speed.Model, error) {
	if p.SpeedModel == "" {
		return speed.Fitted(), nil
	}
	var model speed.Model
	text, err := site.ReadFile(p.SpeedModel)
	if err == nil {
		model, err = speed.Parse(text)
	}
	if err != nil {
		return speed.Fitted(), fmt.Errorf("pack.speed_model: %w", err)
	}
	return model, nil
}
