package main

import (
	"cotenant/agent/pack/measured"
	"cotenant/agent/timeslice/sim"
)

type timeline struct {
	name  string
	steps []sim.Step
}

func readTimelines(dir string) (timelines []timeline, err error) {
	read, err := measured.ReadTimelines(dir)
	for _, t := range read {
		timelines = append(timelines, timeline{t.Name, t.Steps})
	}
	return timelines, err
}
