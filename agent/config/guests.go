package config

import "time"

// Guests is how guests are sent away. A policy's key guests says where there are any.
type Guests struct {
	Grace        time.Duration `mapstructure:"grace"`
	StarvedAfter time.Duration `mapstructure:"starved_after"`
}

func guestDefaults() Guests { return Guests{Grace: 3 * time.Second, StarvedAfter: 10 * time.Minute} }

func (g Guests) validate() []error {
	return []error{
		within("guests.grace", g.Grace, 0, 2*time.Minute),
		within("guests.starved_after", g.StarvedAfter, time.Second, 24*time.Hour),
	}
}
