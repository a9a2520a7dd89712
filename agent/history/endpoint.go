package history

import (
	"github.com/sirupsen/logrus"

	"cotenant/agent/metrics"
)

// endpoint is the metrics server, if there is one. A port that is taken does not stop the agent,
// since share jobs would then fail for the sake of a graph.
type endpoint struct {
	address string
	server  *metrics.Server
}

func (e *endpoint) moveTo(address string, collector metrics.Collector, log logrus.FieldLogger) error {
	if address == e.address {
		return nil
	}
	e.close()
	if address == "" {
		return nil
	}
	server, err := metrics.Listen(address, collector)
	if err != nil {
		return err
	}
	e.address, e.server = address, server
	log.WithField("address", server.Address()).Info("serving metrics")
	return nil
}

func (e *endpoint) close() {
	if e.server != nil {
		e.server.Close()
	}
	*e = endpoint{}
}
