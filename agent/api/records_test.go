package api

import (
	"os"
	"regexp"
	"testing"

	"cotenant/agent/share"
)

func TestRecordsAreThoseThatThePluginReads(t *testing.T) {
	header, err := os.ReadFile("../../spank/half.h")
	if err != nil {
		t.Fatal(err)
	}
	kind := map[string]string{}
	for _, match := range regexp.MustCompile(`RECORD_(\w+) = '(.)'`).FindAllStringSubmatch(string(header), -1) {
		kind[match[1]] = match[2]
	}
	grant := share.Grant{
		Mode: share.MPS, Refusal: "no\x00way", Warning: "mind", Preload: "/lib.so", Device: "GPU-1", Numbered: true,
		Env: map[string]string{"A": ""}, Defaults: map[string]string{"B": "b"}, OtherDevices: []string{"/dev/nvidia1"}, CPUs: []int{0},
	}
	want := ""
	for _, record := range [][2]string{
		{"GRANT", "yes"}, {"MODE", "mps"}, {"REFUSAL", "no way"}, {"MESSAGE", "mind"}, {"PRELOAD", "/lib.so"}, {"DEVICE", "GPU-1"},
		{"NUMBERED", "yes"}, {"ENV", "A="}, {"DEFAULT", "B=b"}, {"OTHER_DEVICE", "/dev/nvidia1"}, {"CPU", "0"},
	} {
		want += kind[record[0]] + record[1] + "\x00"
	}
	if got := string(Reply{Grant: &grant}.Records()); got != want+"\x00" {
		t.Errorf("got %q, want %q and a NUL", got, want)
	}
}

func TestAnEmptyGrantIsToldFromNone(t *testing.T) {
	if empty, none := string(Reply{Grant: &share.Grant{}}.Records()), string(Reply{Error: "busy"}.Records()); empty != "gyes\x00\x00" || none != "\x00" {
		t.Errorf("an empty grant is %q, and none is %q", empty, none)
	}
}
