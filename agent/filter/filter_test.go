package filter

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

func node(partition string, gpus ...share.GPUOffer) slurm.Node {
	return slurm.Node{Partitions: []string{partition}, CPUs: 64, Threads: 2, MemoryMiB: 256000, Offer: &share.Offer{GPUs: gpus}}
}

func gpu(name string, gib uint64, shards int) share.GPUOffer {
	return share.GPUOffer{Type: name, Mode: share.Auto, Shards: shards, Memory: share.Memory{Free: gib * share.GiB, ContextReserve: 512 * share.MiB}}
}

// submit runs the filter in Lua as slurmctld does, once for each job, which is a Lua table's fields.
func submit(t *testing.T, table string, jobs ...string) []string {
	t.Helper()
	return runLua(t, table, `
		local said
		slurm = {SUCCESS = 0, ERROR = -1, NO_VAL = 4294967294, NO_VAL16 = 65534, log_error = function() end,
			log_user = function(format, ...) said = format:format(...) end}
		local submit = dofile("../../etc/cotenant_filter.lua").around(function(job) return job.banned and 7 or 0 end, %s)
		function try(job)
			job.spank_job_env = {}
			for i, name in ipairs((job.share or job.mode) and {"share", "mode"} or {}) do
				job.spank_job_env[i - 1] = job[name] and "_SLURM_SPANK_OPTION_cotenant_gpu_" .. name .. "=" .. job[name] or "OTHER=1"
			end
			said = nil
			local status = submit(job, {p = {flag_default = 1, max_mem_per_node = job.default_cap}, capped = {max_mem_per_cpu = 1000}}, 1000)
			print(status == 0 and table.concat({job.tres_per_node or job.tres_per_job or "-", job.cpus_per_task or "-", job.min_mem_per_node or "-"}, " ")
				or status .. " " .. tostring(said))
		end
		try{%s}`, jobs)
}

// runLua fills the table's path and the jobs into a script, and returns the lines that it prints.
func runLua(t *testing.T, table, format string, jobs []string) []string {
	t.Helper()
	if _, err := exec.LookPath("lua5.1"); err != nil {
		t.Skip("lua5.1 is not installed: run make deps")
	}
	path := filepath.Join(t.TempDir(), "gpus.lua")
	if err := os.WriteFile(path, []byte(table), 0o644); err != nil {
		t.Fatal(err)
	}
	script := fmt.Sprintf(format, Quote(path), strings.Join(jobs, "} try{"))
	lua := exec.Command("lua5.1", "-")
	lua.Stdin = strings.NewReader(script)
	output, err := lua.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return strings.Split(strings.TrimSuffix(string(output), "\n"), "\n")
}

func TestFilter(t *testing.T) {
	big, small, mig := gpu("a100", 80, 8), gpu("v100", 16, 8), gpu("mig", 80, 8)
	mig.MIGSizes = []share.MIGSize{{Shards: 1, Bytes: 9 * share.GiB}, {Shards: 2, Bytes: 19 * share.GiB}, {Shards: 4, Bytes: 39 * share.GiB}}
	observed := big
	observed.Mode = share.Observed
	table := Build([]slurm.Node{
		node("p", big, big), node("capped", big, big), node("two", big, big), node("two", small, small), node("mixed", big, mig),
		node("untyped", gpu("", 80, 8)), node("untyped", gpu("", 16, 8)), node("fine", gpu("a100", 80, 1000)), node("watched", observed),
		node("q\"]\n", big),
	}, map[string]string{"SelectTypeParameters": "CR_CORE_MEMORY"}, slurm.Version{24, 11}).Text

	for job, want := range map[string]string{
		``:                         "- - -",
		`share="25%"`:              "gres/shard:2 8 32000",
		`share=" 26 % "`:           "gres/shard:3 12 48000",
		`share="10gb"`:             "gres/shard:2 8 32000",
		`share="9.4GiB"`:           "gres/shard:1 4 16000",
		`share="25%", banned=1`:    "7 nil",
		`share="25%", num_tasks=4`: "gres/shard:2 2 32000",
		`share="25%", cpus_per_task=1, min_mem_per_cpu=5`:                 "gres/shard:2 1 -",
		`share="25%", partition="capped"`:                                 "gres/shard:2 8 8000",
		`share="25%", default_cap=500`:                                    "gres/shard:2 8 500",
		`share="25%", default_cap=500, partition="two"`:                   "gres/shard:2 8 32000",
		`share="25%", partition="watched"`:                                "gres/shard:2 - -",
		`share="25%", partition="q\"]\n"`:                                 "gres/shard:2 16 64000",
		`share="25%", tres_per_node="gres/nvme:1"`:                        "gres/nvme:1,gres/shard:2 8 32000",
		`share="0.1%", partition="fine"`:                                  "gres/shard:8 2 2048",
		`share="10G", partition="two"`:                                    "gres/shard:6 24 96000",
		`share="10G", partition="two", tres_per_node="gres/shard:a100"`:   "gres/shard:a100:2 8 32000",
		`share="30G", partition="two"`:                                    "gres/shard:a100:4 16 64000",
		`share="30G", partition="untyped"`:                                "no Type= tells them apart",
		`share="25%", partition="cpu"`:                                    "no GPU that this job can get is shared",
		`tres_per_node="gres/shard=3", partition="mixed"`:                 "gres/shard:a100:3 12 48000",
		`tres_per_node="gres/shard:3", partition="mixed", mode="MIG"`:     "gres/shard:mig:4 16 64000",
		`tres_per_node="gres/shard:mig:1", partition="mixed", mode="mps"`: "in MIG mode",
		`tres_per_job="gres/gpu:1", partition="mixed"`:                    "gres/gpu:a100:1 - -",
		`tres_per_node="gres/gpu:2", partition="mixed"`:                   "gres/gpu:2 - -",
		`tres_per_node="gres/gpu:2"`:                                      "gres/gpu:2 - -",
		`tres_per_node="gres/shard:1k"`:                                   "more than --gres=shard:8",
		`tres_per_node="gres/shard:2", share="25%"`:                       "Leave one out",
		`share="\27[2J"`:                                                  "'?[2J' cannot be read",
		`share="25%", num_tasks="a bug"`:                                  "-1 cotenant: the submit filter failed",
	} {
		if got := submit(t, table, job)[0]; got != want && (strings.HasPrefix(want, "gres") || !strings.Contains(got, want)) {
			t.Errorf("%s\n got %s\nwant %s", job, got, want)
		}
	}
}

func TestWithABrokenTable(t *testing.T) {
	got := submit(t, "return {", `share="25%"`, `tres_per_node="gres:shard:2"`, `tres_per_node="gres:gpu:1"`)
	if !strings.Contains(got[0], "cotenant filter-table") || got[1] != "gres:shard:2 - -" || got[2] != "gres:gpu:1 - -" {
		t.Error(got)
	}
}

// The filter and the agent work out memory apart, and must agree.
func TestMemoryAskedForIsUsable(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	for _, offer := range []share.GPUOffer{gpu("a", 79, 8), gpu("a", 15, 7), gpu("a", 140, 1000)} {
		var sizes []uint64
		var jobs []string
		for i := range 300 {
			sizes = append(sizes, 1+random.Uint64N(offer.Limit(1, 1)/share.MiB))
			jobs = append(jobs, fmt.Sprintf(`share="%dM"`, sizes[i]))
		}
		for i, got := range submit(t, Build([]slurm.Node{node("p", offer)}, nil, slurm.Version{22, 5}).Text, jobs...) {
			if want := fmt.Sprintf("gres:shard:%d ", offer.CountFor(sizes[i]*share.MiB, offer.Shards)); !strings.HasPrefix(got, want) {
				t.Errorf("%d MiB of %+v: %s", sizes[i], offer, got)
			}
		}
	}
}

func TestRandomTextIsRefusedWithAReason(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 3))
	pieces := []string{"0", "1", "25", ".", "-", "%", "G", "e9", "0x", " ", ":", "=", ",", "inf", "nan", "\n", "999999999999999999999", "shard", "gpu"}
	var jobs []string
	for i := range 3000 {
		text := ""
		for range 1 + random.IntN(5) {
			text += pieces[random.IntN(len(pieces))]
		}
		jobs = append(jobs, []string{"share=" + Quote(text), "tres_per_node=" + Quote("gres:shard:"+strings.ReplaceAll(text, "\n", ""))}[i%2])
	}
	for i, got := range submit(t, Build([]slurm.Node{node("p", gpu("a", 80, 8))}, nil, slurm.Version{22, 5}).Text, jobs...) {
		if strings.Contains(got, "filter failed") || strings.HasPrefix(got, "- ") {
			t.Errorf("%s: %s", jobs[i], got)
		}
	}
}
