// Command cotenant-hook is started by the prolog and epilog scripts, for jobs that have a GPU, and as a container starts.
package main

import (
	"context"
	"fmt"
	"os"
	"strings"

	"cotenant/agent/api"
	"cotenant/agent/hook"
	"cotenant/cmd/internal/jobenv"
)

func main() {
	var err error
	switch command := strings.Join(os.Args[1:], " "); api.Op(command) {
	case api.Prolog, api.Epilog:
		err = hook.Script(api.Op(command), os.Getenv)
	case "env":
		err = jobenv.Print(context.Background(), os.Stdout)
	default:
		fmt.Fprintln(os.Stderr, "usage: cotenant-hook prolog|epilog|env")
		os.Exit(2)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "cotenant:", err)
		os.Exit(1)
	}
}
