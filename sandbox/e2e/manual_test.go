package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

// printedAfter is the first block of commands that follows these words in a page. It stops at any failure.
func printedAfter(t *testing.T, page, words string) string {
	text, err := os.ReadFile("../../" + page)
	must(t, err)
	found := regexp.MustCompile("(?s)" + regexp.QuoteMeta(words) + ".*?```sh\n(.*?)```").FindSubmatch(text)
	if found == nil {
		t.Fatalf("%s has no commands after %q", page, words)
	}
	return "set -e\n" + strings.ReplaceAll(string(found[1]), " && ", "; ")
}

func runAtTheTop(t *testing.T, script string) string {
	t.Parallel()
	cmd := exec.CommandContext(t.Context(), "bash", "-c", script)
	cmd.Dir = "../.."
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return string(output)
}

func TestTheREADMEsCommands(t *testing.T) {
	const leaveNothing = "trap '[ ! -e \"$COTENANT_SANDBOX\" ] || cotenant-sandbox down' EXIT\n"
	output := runAtTheTop(t, leaveNothing+printedAfter(t, "README.md", "To run jobs of your own"))
	(&rig{t: t}).want(output, fmt.Sprint("total_bytes=", 19712<<20), "10.0 GiB")
}

func TestTheDemo(t *testing.T) {
	stock, ours, _ := strings.Cut(runAtTheTop(t, "sandbox/demo.sh 1"), "== With cotenant")
	(&rig{t: t}).want(stock, "CUDA_ERROR_OUT_OF_MEMORY")
	(&rig{t: t}).want(ours, "got its 50 GiB and completed", "cotenant: out of GPU memory")
}

func TestTheInstallPagesRehearsal(t *testing.T) {
	r := start(t, stockCluster, withAccounting)
	r.want(r.sh("%s", printedAfter(t, "docs/install.md", "## Rehearse")), "one GPU means a share here", fmt.Sprint("total_bytes=", 19712<<20))
}
