package emutest

import (
	"debug/elf"
	"strings"
	"testing"

	"cotenant/sandbox/emu"
)

// NVMLFunctions lists every function of the machine's NVML, for a test that tries a fault in each.
func NVMLFunctions(t testing.TB, machine *emu.Machine) []string {
	t.Helper()
	library, err := elf.Open(machine.NVMLPath())
	if err != nil {
		t.Fatal(err)
	}
	defer library.Close()
	symbols, err := library.DynamicSymbols()
	var names []string
	for _, symbol := range symbols {
		if strings.HasPrefix(symbol.Name, "nvml") && symbol.Section != elf.SHN_UNDEF {
			names = append(names, symbol.Name)
		}
	}
	if len(names) == 0 {
		t.Fatalf("%s has no functions: %v", machine.NVMLPath(), err)
	}
	return names
}
