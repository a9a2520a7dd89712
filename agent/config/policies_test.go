package config

import (
	"strings"
	"testing"

	"cotenant/agent/internal/policy"
	"cotenant/agent/share"
)

func TestLaterPoliciesWinKeyByKey(t *testing.T) {
	config, err := Parse([]byte("\uFEFFPolicies:\r\n" +
		"- {Partition: [class, lab], One_GPU: 25 %, max_share: 40gb, limit: 30%}\r\n" +
		"- {partition: 'class, other', qos: Long, one_gpu: Whole, mode: MPS}\r\n" +
		"- {account: 4711, limit: 100%}\r\n"))
	if err != nil {
		t.Fatal(err)
	}
	quarter, most := policy.Amount{Fraction: 0.25}, policy.Amount{Bytes: 40 * share.GiB}
	for job, want := range map[[3]string]policy.Terms{
		{"lab", "long", "a"}:   {OneGPU: quarter, MaxShare: most, Limit: 0.3},
		{"class", "long", "a"}: {OneGPU: policy.Amount{Whole: true}, MaxShare: most, Mode: share.MPS, Limit: 0.3},
		{"class", "", "4711"}:  {OneGPU: quarter, MaxShare: most, Limit: 1},
		{"elsewhere", "", "a"}: {},
	} {
		if got := config.Policies.For(job[0], job[1], job[2]); got != want {
			t.Errorf("%v: got %+v, want %+v", job, got, want)
		}
	}
}

func TestAWrongPolicyIsRefusedWithItsKeyAndCure(t *testing.T) {
	for text, want := range map[string]string{
		`{partition: a, one_gpu: 25%}`:                                    "must be a list",
		`[{partition: a, Partition: b, limit: 5%}]`:                       "policies[0].partition is given twice",
		`[{account: [12, 0123], limit: 5%}]`:                              "0123 would be read as a number or date: put it in quotes",
		`[class]`:                                                         "policies[0] must be keys",
		`[{one_gpu: 25%}]`:                                                "policies[0] names no jobs",
		`[{partition: a}]`:                                                "policies[0] sets nothing",
		`[{partition: , qos: a, one_gpu: 25%}]`:                           "policies[0].partition has no value",
		`[{partition: [], qos: a, one_gpu: 25%}]`:                         "policies[0].partition has no value",
		`[{partition: "gpu*", one_gpu: 25%}]`:                             "list each in full",
		`[{partition: a, one_gpu: 25}]`:                                   `policies[0].one_gpu' "25" is not a share: give a percentage`,
		`[{partition: a, one_gpu: 0G}]`:                                   "is not a share",
		`[{partition: a, one_gpu: {fraction: 2}}]`:                        "is not a share",
		`[{partition: a, one_gpu: 101%}]`:                                 "up to 100",
		`[{partition: a, max_share: auto}]`:                               "auto is not a share",
		`[{partition: a, first_run: auto}]`:                               "auto is not a share",
		`[{partition: a, first_run: 50%, max_share: 25%}]`:                "policies[0].first_run: 50% is above max_share",
		`[{partition: a, extend_time: 0.5}]`:                              "from 1 to 100, or off",
		`[{partition: a, extend_time: true}]`:                             "from 1 to 100, or off",
		`[{partition: a, extend_time: NaN}]`:                              "from 1 to 100, or off",
		`[{partition: a, one_gpu: auto, dry_run: true}]`:                  "write one_gpu: dry_run",
		`[{partition: a, max_share: whole}]`:                              "write 100%",
		`[{partition: a, one_gpu: 50%, max_share: 25%}]`:                  "policies[0].one_gpu: 50% is above max_share, 25%",
		`[{partition: a, idle_warn: 30}]`:                                 "write it with its unit",
		`[{partition: a, idle_warn: 2h, idle_cancel: 1h}]`:                "idle_warn must come before idle_cancel",
		`[{partition: a, idle_warn: never, idle_cancel: 1h}]`:             "no job is cancelled unwarned",
		`[{partition: a, limit: 0.5}]`:                                    "as in 60%",
		`[{partition: a, mode: fast}]`:                                    "is not a mode",
		`[{qos: a, limit: 5%}, {partition: a, guests: some}]`:             "policies[1].guests",
		`[{partition: a, limit: 5%, user: b}]`:                            "matches by partition, qos or account",
		"[" + strings.Repeat("{qos: a, limit: 5%},", maxPolicies+1) + "]": "can list many names",
	} {
		if _, err := Parse([]byte("policies: " + text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80s: got %v, want %q", text, err, want)
		}
	}
}
