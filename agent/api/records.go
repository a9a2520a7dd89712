package api

import (
	"strconv"
	"strings"
)

// The kinds of record, as spank/half.h names them.
const (
	recordGrant       = 'g'
	recordMode        = 'm'
	recordRefusal     = 'r'
	recordMessage     = 's'
	recordEnv         = 'e'
	recordDefault     = 'f'
	recordPreload     = 'p'
	recordDevice      = 'd'
	recordNumbered    = 'n'
	recordOtherDevice = 'o'
	recordCPU         = 'c'
	recordWaiting     = 'w'
	recordGather      = 'a'
)

// Records is the reply's grant and lines in the form that the plugin's C half reads: strings that
// each start with a kind and end with a NUL, then an empty one.
func (r Reply) Records() []byte {
	var out records
	for _, line := range r.Lines {
		out.add(recordMessage, line)
	}
	out.add(recordWaiting, r.Waiting)
	for _, word := range r.Gather {
		out.add(recordGather, word)
	}
	grant := r.Grant
	if grant == nil {
		return append(out, 0)
	}
	out.add(recordGrant, "yes")
	out.add(recordMode, string(grant.Mode))
	out.add(recordRefusal, grant.Refusal)
	out.add(recordMessage, grant.Warning)
	out.add(recordPreload, grant.Preload)
	out.add(recordDevice, grant.Device)
	if grant.Numbered {
		out.add(recordNumbered, "yes")
	}
	for name, value := range grant.Env {
		out.add(recordEnv, name+"="+value)
	}
	for name, value := range grant.Defaults {
		out.add(recordDefault, name+"="+value)
	}
	for _, file := range grant.OtherDevices {
		out.add(recordOtherDevice, file)
	}
	for _, cpu := range grant.CPUs {
		out.add(recordCPU, strconv.Itoa(cpu))
	}
	return append(out, 0)
}

type records []byte

func (r *records) add(kind byte, value string) {
	if value != "" {
		*r = append(append(*r, kind), strings.ReplaceAll(value, "\x00", " ")+"\x00"...)
	}
}
