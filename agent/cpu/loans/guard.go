package loans

import (
	"fmt"
	"io"
	"os/exec"
	"syscall"
	"time"
)

const (
	renewal = time.Second
	// patience is how long a stalled agent's loans last.
	patience = 5 * renewal
)

// guardScript takes back every loan when its input ends, or is silent for $2 seconds. Without it, a
// borrower would outlive a dead agent on cores that Slurm has since given to another job.
const guardScript = `trap '' TERM HUP INT
while read -r -t "$2" _; do :; done
for loan in "$1"/job_*; do
	read -r own <"$loan/own/cpuset.cpus" && echo "$own" >"$loan/cpuset.cpus"
done`

// guard is a process that outlives the agent by a moment.
type guard struct {
	lease   io.WriteCloser
	ended   chan struct{}
	renewed time.Time
}

func startGuard(loans string, patience time.Duration) (*guard, error) {
	cmd := exec.Command("bash", "-c", guardScript, "cotenant-loan-guard", loans, fmt.Sprint(patience.Seconds()))
	cmd.Env, cmd.SysProcAttr = []string{}, &syscall.SysProcAttr{Setsid: true}
	lease, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start the process that ends loans if the agent dies: %w", err)
	}
	g := &guard{lease: lease, ended: make(chan struct{}), renewed: time.Now()}
	go func() {
		_ = cmd.Wait() // it fails if there was no loan to end
		close(g.ended)
	}()
	return g, nil
}

// renew is false if there is no guard any more.
func (g *guard) renew() bool {
	if g == nil {
		return false
	}
	select {
	case <-g.ended:
		return false
	default:
	}
	if time.Since(g.renewed) < renewal {
		return true
	}
	g.renewed = time.Now()
	_, err := io.WriteString(g.lease, "\n")
	return err == nil
}

func (g *guard) stop() {
	if g != nil {
		_ = g.lease.Close()
		<-g.ended
	}
}
