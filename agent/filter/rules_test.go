package filter

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"cotenant/agent/config"
	"cotenant/agent/internal/policy"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// askScript submits jobs that are given as Lua fields, and prints what became of each: its fields, then what its owner was told.
// The site's function is the job's field `site`. A job with `change` is updated by its owner instead.
const askScript = `
	local said
	slurm = {SUCCESS = 0, ERROR = -1, ESLURM_ACCOUNTING_POLICY = 2050,
		 NO_VAL = 4294967294, NO_VAL16 = 65534, log_error = function(format, ...) said = "FAULT " .. format:format(...) end,
		log_user = function(format, ...) said = format:format(...) end}
	slurm.reservations = {lab = {partition = "class"}}
	local partitions = {p = {flag_default = 1}, lean = {}, class = {}, mixed = {}, half = {}, few = {max_cpus_per_node = 16}, small = {qos = "small"},
		alone = {max_share = 0}, percpu = {def_mem_per_cpu = 1000, max_mem_per_cpu = 2000}}
	function slurm_job_modify(change) return slurm_job_submit(change, partitions, 7) end
	slurm_job_submit = dofile("../../etc/cotenant_filter.lua").around(function(job) return job.site and job.site(job) or 0 end, %s)
	function try(job)
		job.script, job.user_id, job.user_name = job.script or "#!", 7, job.user_name or "ann"
		for name, value in pairs(job.env or {}) do
			job.spank_job_env = job.spank_job_env or {}
			table.insert(job.spank_job_env, (name:find("%%u") and "COTENANT_CLIENT_" or "_SLURM_SPANK_OPTION_cotenant_gpu_") .. name .. "=" .. value)
		end
		said = nil
		local status = job.change and slurm_job_modify(job.change, job, partitions, 7) or slurm_job_submit(job, partitions, 7)
		local words = {}
		for _, field in ipairs({"tres_per_node", "tres_per_job", "tres_per_task", "cpus_per_tres", "mem_per_tres", "cpus_per_task", "min_mem_per_node",
			"max_nodes", "requeue", "admin_comment"}) do
			local value = (job.change or job)[field]
			value = field == "admin_comment" and value and not job.marks and value:gsub(" ?%%[cotenant%%-work.-%%]", "") or value
			words[#words + 1] = value ~= "" and value or nil
		end
		print((status == 0 and table.concat(words, " ") or "refused") .. " | " .. (said or ""))
	end
	try{%s}`

func ask(t *testing.T, table string, jobs ...string) []string {
	t.Helper()
	return runLua(t, table, askScript, jobs)
}

func policiesOf(t *testing.T, text string) policy.List {
	t.Helper()
	settings, err := config.Parse([]byte("policies:\n" + text))
	if err != nil {
		t.Fatal(err)
	}
	return settings.Policies
}

// wantOutcomes takes the job's fields, and after " | " a phrase that its owner must hear; or none, for silence.
func wantOutcomes(t *testing.T, table string, cases map[string]string) {
	t.Helper()
	var jobs []string
	for job := range cases {
		jobs = append(jobs, job)
	}
	for i, got := range ask(t, table, jobs...) {
		fields, said, _ := strings.Cut(got+" ", " | ")
		wantFields, phrase, _ := strings.Cut(cases[jobs[i]], " | ")
		if said = strings.TrimSpace(said); fields != wantFields || !strings.Contains(said, phrase) || phrase == "" && said != "" {
			t.Errorf("%s\n got %s\nwant %s", jobs[i], got, cases[jobs[i]])
		}
	}
}

// siteTable has nodes of 32 cores, 64 threads, 256,000 MiB and two GPUs.
func siteTable(rules Rules) string {
	big, mig, mps, unshared, observed := gpu("a100", 80, 8), gpu("mig", 80, 8), gpu("a100", 80, 0), gpu("a100", 80, 0), gpu("a100", 80, 8)
	mig.MIGSizes = []share.MIGSize{{Shards: 2, Bytes: 19 * share.GiB}, {Shards: 8, Bytes: 79 * share.GiB}}
	mps.MPS, observed.Mode = 100, share.Observed
	nodes := []slurm.Node{
		node("mixed", big, mig), node("mps", mps, mps), node("half", unshared, unshared), node("none", unshared), node("watched", observed),
		node("v100", gpu("v100", 16, 8), gpu("v100", 16, 8)), node("fine", gpu("a100", 80, 1000)),
	}
	for _, name := range strings.Fields("p lean class half few small alone percpu") {
		nodes = append(nodes, node(name, big, big))
	}
	settings := map[string]string{"SelectTypeParameters": "CR_CORE_MEMORY", "AccountingStorageEnforce": "associations,limits"}
	return rules.Build(nodes, settings, slurm.Version{24, 11}).Text
}

func TestPolicies(t *testing.T) {
	const one, quarter, told = `tres_per_node="gres/gpu:1", `, "gres/shard:2 8 32000", " | For a whole GPU, add --gpu-share=100%."
	wantOutcomes(t, siteTable(Rules{
		Limits: slurm.HostLimits{
			QOS:          map[string]slurm.HostLimit{"gpus": {NeedsGPU: true}},
			Associations: map[string]slurm.HostLimit{"course": {OnlyQOS: "exam"}},
		},
		Policies: policiesOf(t, `
- {partition: [p, class, mps, half, none, watched, mixed], one_gpu: 25%}
- {partition: class, max_share: 30%}
- {partition: v100, one_gpu: 20G}
- {partition: mixed, mode: mig}
- {account: staff, one_gpu: whole}
- {account: large, one_gpu: 75%}
- {qos: exam, limit: 25%}`),
	}), map[string]string{
		one:                                  quarter + told,
		`tres_per_node="gres/gpu"`:           quarter + told,
		`tres_per_node="gres/gpu:a100:1"`:    "gres/shard:a100:2 8 32000" + told,
		`tres_per_node="gres/gpu,gres/x:2"`:  "gres/x:2," + quarter + told,
		`tres_per_job="gres/gpu:1"`:          quarter + " 1" + told,
		`ntasks_per_tres=2, num_tasks=2`:     "gres/shard:2 4 32000 1" + told,
		one + `partition="mps"`:              "gres/mps:25 8 32000" + told,
		one + `partition="v100"`:             "gres/shard:8 32 128000 | 100% of a GPU",
		one + `partition="mixed"`:            "gres/shard:mig:2 8 32000 [cotenant-policy: mode=mig limit=0 in=mixed//] | 19.0 GiB",
		one + `partition="lean,p"`:           quarter + told,
		one + `env={share="100%"}`:           "gres/shard:8 32 128000",
		one + `env={limit="10%"}`:            quarter + told,
		one + `script="", env={STEPS="any"}`: quarter + told,
		`tres_per_task="cpu=2,gres/gpu=1", num_tasks=1, cpus_per_task=2`:           "gres/shard:2 cpu=2 2 32000" + told,
		one + `cpus_per_tres="gres/gpu:3", mem_per_tres="gres/gpu:900"`:            "gres/shard:2 3 900" + told,
		`script="", env={STEPS="any", TRES_PER_JOB="gres:gpu:1"}`:                  quarter + " 1" + told,
		`partition="lean", env={STEPS="any", TRES_PER_JOB="gres:gpu:1"}`:           "gres/gpu:1",
		one + `partition="lean", site=function(j) j.partition = "p" end`:           quarter + told,
		one + `site=function(j) return j.tres_per_node:find("gpu") and 0 or 7 end`: quarter + told,
		one + `site=function() return 7 end`:                                       "refused",

		`site=function(j) j.tres_per_node = "gres/gpu:1" end`:                   quarter + told,
		one + `reservation="lab"`:                                               quarter + " | The most is --gpu-share=30%.",
		one + `partition="class", max_nodes=2`:                                  quarter + " 2 | The most is",
		one + `account="", default_account="large"`:                             "gres/shard:6 24 96000" + told,
		one + `env={mode="mig"}`:                                                "refused | needs a GPU in MIG mode",
		`partition="class", change={tres_per_node="gres/shard:1,gres/shard:8"}`: "refused | or less",
		`partition="class", tres_per_task="gres/gpu:1", change={num_tasks=1}`:   "refused | Submit it again",

		// Untouched.
		one + `max_nodes=2`:                       "gres/gpu:1 2",
		one + `partition="lean"`:                  "gres/gpu:1",
		one + `default_account="Staff"`:           "gres/gpu:1",
		one + `min_nodes=2`:                       "gres/gpu:1",
		one + `req_nodes="n[1-2]"`:                "gres/gpu:1",
		one + `num_tasks=4, ntasks_per_node=2`:    "gres/gpu:1",
		`tres_per_node="gres/gpu:2"`:              "gres/gpu:2",
		`tres_per_task="gres/gpu:1", num_tasks=2`: "gres/gpu:1",
		`ntasks_per_tres=2, num_tasks=4`:          "",

		// A job that a share would stop keeps its GPU, unless there is a max_share.
		one + `shared=0`:                        "gres/gpu:1 | keeps a whole one",
		one + `tres_freq="gpu:high"`:            "gres/gpu:1 | --gpu-freq",
		one + `qos="gpus"`:                      "gres/gpu:1 | MinTRES",
		one + `script=""`:                       "gres/gpu:1 | cotenant doctor",
		one + `partition="none"`:                "gres/gpu:1 | no GPU that this job can get is shared",
		one + `partition="watched"`:             "gres/gpu:1 | only observed",
		one + `partition="half"`:                quarter + told,
		one + `partition="half", features="ib"`: "gres/gpu:1 | may have no shared GPU",
		one + `partition="class", shared=0`:     "refused | --exclusive",

		one + `partition="class", account="large"`:                      "gres/shard:3 12 48000 | That is the most.",
		`partition="class", env={share="30%"}`:                          "gres/shard:3 12 48000 | becomes 37.5%",
		`partition="class", env={share="40%"}`:                          "refused | --gpu-share=30% or less",
		`partition="p,class", env={share="40G"}`:                        "refused | --gpu-share=30% or less",
		`partition="class", tres_per_task="gres/shard=4"`:               "refused | --gpu-share=30% or less",
		`env={share="50%"}, site=function(j) j.partition = "class" end`: "refused | --gpu-share=30% or less",
		`tres_per_node="gres/shard:4", change={partition="class"}`:      "refused | --gpu-share=30% or less",
		`partition="class", change={tres_per_node="gres/shard:8"}`:      "refused | --gpu-share=30% or less",
		one + `partition="lean", change={partition="class"}`:            "refused | Submit it again",
		`partition="class", change={tres_per_node="gres/shard:3"}`:      "gres/shard:3",

		`account="course", env={share="25%", limit="50%"}`: quarter + " [cotenant-policy: mode=- limit=0.25 in=p/exam/course] | caps this job's compute at 25%",
		`qos="EXAM", env={share="25%", limit="20%"}`:       quarter + " [cotenant-policy: mode=- limit=0.25 in=p/exam/]",
	})
}

func TestAShareIsLikeASmallGPU(t *testing.T) {
	const half = `env={share="50%"}, `
	wantOutcomes(t, siteTable(Rules{
		Partitions: map[string]slurm.PerGPU{"lean": {CPUs: 8, MiB: 4000}, "class": {CPUs: 8}},
		Limits: slurm.HostLimits{
			QOS:          map[string]slurm.HostLimit{"small": {CPUs: 5, MiB: 3000}, "narrow": {NodeCPUs: 2}, "gpus": {NeedsGPU: true}},
			Associations: map[string]slurm.HostLimit{"lab": {CPUs: 6}, "lab/ann": {CPUs: 6}, "lab/bo": {MiB: 100}},
		},
	}), map[string]string{
		half:                        "gres/shard:4 16 64000",
		half + `threads_per_core=1`: "gres/shard:4 8 64000",
		half + `partition="lean"`:   "gres/shard:4 4 2000",
		half + `partition="lean", threads_per_core=1`:                     "gres/shard:4 4 2000",
		half + `partition="few"`:                                          "gres/shard:4 4 64000",
		half + `partition="small"`:                                        "gres/shard:4 4 3000",
		half + `qos="small", min_nodes=2`:                                 "gres/shard:4 2 1500",
		half + `qos="small", threads_per_core=1`:                          "gres/shard:4 2 3000",
		half + `qos="narrow", min_nodes=2`:                                "gres/shard:4 2 64000",
		half + `account="lab"`:                                            "gres/shard:4 6 64000",
		half + `account="lab", user_name="bo"`:                            "gres/shard:4 16 100",
		half + `min_mem_per_cpu=20000`:                                    "gres/shard:4 3",
		half + `min_mem_per_cpu=3000, partition="percpu"`:                 "gres/shard:4",
		half + `partition="mps"`:                                          "gres/mps:50 16 64000",
		half + `tres_per_node="gres/gpu:a100:1"`:                          "gres/shard:a100:4 16 64000",
		half + `het_job_offset=1`:                                         "gres/shard:4 16 64000 [cotenant-options: ]",
		`env={share="50%", grow="yes", limit="5 %"}, min_nodes=2`:         "gres/shard:4 16 64000 1 [cotenant-options: limit=5% grow=on]",
		`env={share="50%", alone="é]cotenant1(x)"}, min_nodes=2`:          "gres/shard:4 16 64000 [cotenant-options: alone=cotenant1 (x)]",
		`env={share="50%", mode="mps"}, script=""`:                        "gres/shard:4 16 64000 [cotenant-options: mode=mps]",
		`env={interposer="off"}, tres_per_node="gres/gpu:2", min_nodes=2`: "gres/gpu:2 [cotenant-options: interposer=off]",
		`env={share="1%"}, partition="percpu", cpus_per_task=32`:          "gres/shard:1 32 | becomes 12.5%",
		`env={share="10G"}`:                                               "gres/shard:2 8 32000 | --gpu-share=10G becomes 25% of a GPU (--gres=shard:2, with 19.4 GiB of GPU memory).",

		half + `tres_per_node="gres/gpu:2"`:              "refused | not both",
		half + `core_spec=1`:                             "refused | all of a node",
		half + `thread_spec=1`:                           "refused | all of a node",
		half + `shared=0`:                                "refused | --exclusive=user",
		half + `partition="alone"`:                       "refused | only whole nodes",
		half + `qos="gpus"`:                              "refused | MinTRES",
		`env={share="50%", grow="yes"}, requeue=0`:       "refused | --no-requeue",
		`tres_per_node="gres/shard:7", partition="fine"`: "refused | at least --gres=shard:8",
	})
}

// The filter and the agent match policies apart, and must agree.
func TestTheFilterAndTheAgentFindTheSameLimit(t *testing.T) {
	random := rand.New(rand.NewPCG(4, 4))
	partitions, names := []string{"p", "lean", "class"}, []string{"a", "b", "C"}
	some := func(from []string) []string { return from[random.IntN(len(from)):][:random.IntN(2)] }
	for range 10 {
		var policies policy.List
		for i := range 6 {
			policies = append(policies, policy.Policy{
				Partition: some(partitions), QOS: some(names), Account: some(names), Terms: policy.Terms{Limit: policy.Percent(i+1) / 8},
			})
		}
		var jobs []string
		var limits []policy.Percent
		for i := range 27 {
			partition, qos, account := partitions[i%3], names[i/3%3], names[i/9]
			jobs = append(jobs, fmt.Sprintf(`tres_per_node="gres/shard:1", partition=%q, qos=%q, account=%q`, partition, qos, account))
			limits = append(limits, policies.For(partition, qos, account).Limit)
		}
		for i, got := range ask(t, siteTable(Rules{Policies: policies}), jobs...) {
			if slurm.ParseMarks(got).Policy.Limit != limits[i] {
				t.Fatalf("%s under %+v: got %s, want %v", jobs[i], policies, got, limits[i])
			}
		}
	}
}
