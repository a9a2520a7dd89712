package agent

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// imports maps each of our packages to one of go list's lists.
func imports(t *testing.T, list string) map[string][]string {
	t.Helper()
	output, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .`+list+` " "}}`, "cotenant/...").Output()
	if err != nil {
		t.Fatal(err)
	}
	graph := map[string][]string{}
	for line := range strings.Lines(string(output)) {
		words := strings.Fields(line)
		graph[words[0]] = words[1:]
	}
	return graph
}

func uses(imports []string, part string) bool {
	return slices.ContainsFunc(imports, func(path string) bool { return strings.Contains(path, part) })
}

func TestWhatEachProgramLinks(t *testing.T) {
	graph := imports(t, "Deps")
	for program, barred := range map[string][]string{
		"cotenant/spank/step":        {"go-sqlite3", "go-nvml", "viper", "cotenant/sandbox"},
		"cotenant/cmd/cotenant-hook": {"go-sqlite3", "go-nvml", "viper", "cotenant/sandbox"},
		"cotenant/cmd/cotenant":      {"go-sqlite3", "go-nvml", "cotenant/sandbox"},
		"cotenant/cmd/cotenantd":     {"cotenant/sandbox", "go-nvml/pkg/nvml/mock"},
		"cotenant/agent/share":       {"cotenant/"},
	} {
		for _, part := range barred {
			if len(graph[program]) == 0 || uses(graph[program], part) {
				t.Errorf("%s is missing, or links %s", program, part)
			}
		}
	}
}

func TestImportsPointOneWay(t *testing.T) {
	for path, direct := range imports(t, "Imports") {
		for library, owner := range map[string]string{"go-nvml": "cotenant/agent/gpu", "spf13/viper": "cotenant/agent/config", "go-sqlite3": "cotenant/db"} {
			if uses(direct, library) && path != owner {
				t.Errorf("%s imports %s, which belongs to %s", path, library, owner)
			}
		}
		inner := strings.HasPrefix(path, "cotenant/agent") || strings.HasPrefix(path, "cotenant/db")
		if inner && (uses(direct, "cotenant/cmd") || uses(direct, "cotenant/sandbox") || path != "cotenant/agent" && uses(direct, "cotenant/agent/node")) {
			t.Errorf("%s imports outwards: %v", path, direct)
		}
	}
}

func TestShippedProgramsLinkNoTestHelper(t *testing.T) {
	graph := imports(t, "Deps")
	for _, program := range []string{"spank/step", "cmd/cotenant-hook", "cmd/cotenant", "cmd/cotenantd", "cmd/cotenant-selftest"} {
		linked := graph["cotenant/"+program]
		if len(linked) == 0 {
			t.Errorf("%s is missing", program)
		}
		for _, path := range linked {
			isHelper := strings.HasPrefix(path, "cotenant/") && strings.HasSuffix(path, "test") && path != "cotenant/agent/selftest"
			if isHelper || path == "testing" || strings.HasPrefix(path, "cotenant/sandbox") {
				t.Errorf("%s links %s", program, path)
			}
		}
	}
}
