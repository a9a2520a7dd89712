package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"cotenant/sandbox/cluster"
	"cotenant/sandbox/emu/emutest"
)

func stockCluster(o *cluster.Options) { o.Stock = true }

// install runs make install on what is built already, and returns the prefix.
func install(t *testing.T, prefix string, args ...string) string {
	t.Helper()
	output, err := runMake(t, append(args, "install", "PREFIX="+prefix)...)
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return prefix
}

func runMake(t *testing.T, args ...string) (string, error) {
	bin := filepath.Dir(emutest.Product(t, "cotenantd"))
	for _, pattern := range []string{"*", "emu/*"} {
		built, _ := filepath.Glob(filepath.Join(bin, pattern))
		for _, path := range built { // other tests are running these
			args = append(args, "--old-file=bin"+strings.TrimPrefix(path, bin))
		}
	}
	cmd := exec.Command("make", append([]string{"--no-print-directory", "-C", filepath.Dir(bin)}, args...)...)
	cmd.Env = append(os.Environ(), "MAKEFLAGS=", "DESTDIR=")
	output, err := cmd.CombinedOutput()
	return string(output), err
}

// restartSlurm makes a change of GRES take effect.
func (r *rig) restartSlurm() {
	r.t.Helper()
	must(r.t, r.RestartSlurm(r.t.Context()))
}

// startInstalledAgent leaves root only the capabilities that the systemd unit does.
func (r *rig) startInstalledAgent(prefix string) {
	r.t.Helper()
	command := []string{prefix + "/sbin/cotenantd"}
	if os.Geteuid() == 0 {
		unit, err := os.ReadFile(prefix + "/lib/systemd/system/cotenantd.service")
		must(r.t, err)
		kept := "--bounding-set=-all"
		for _, match := range regexp.MustCompile(`CAP_(\w+)`).FindAllStringSubmatch(string(unit), -1) {
			kept += ",+" + strings.ToLower(match[1])
		}
		command = append([]string{"setpriv", kept}, command...)
	}
	r.startAgentWith(command...)
}

// driverPaths let a program find the first node's emulated driver.
func (r *rig) driverPaths() []string {
	return []string{"LD_LIBRARY_PATH=" + r.machine().LibDir(), "PATH=" + r.machine().BinDir() + ":" + os.Getenv("PATH")}
}

func (r *rig) startAgentWith(command ...string) {
	r.t.Helper()
	name := cluster.AgentName(r.NodeNames[0])
	must(r.t, r.Spawn(name, r.driverPaths(), command[0], command[1:]...))
	must(r.t, r.Await(r.t.Context(), name, func() bool {
		_, err := r.try("cotenant status && cotenant filter-table --output ../etc/gpus.lua")
		return err == nil
	}))
}

// useInstalled makes the installed command the sandbox's only one.
func (r *rig) useInstalled(prefix string) {
	r.sh("rm -f ../bin/* ../etc/job_submit.lua && ln -s %s/bin/* ../bin", prefix)
}

const applyPatch = "patch -d / -p1 --binary --force <cotenant.patch"

func TestInstallOnAStockClusterAndRemove(t *testing.T) {
	r := start(t, stockCluster, func(o *cluster.Options) { o.MIGGPUs = 1 })
	prefix := install(t, r.Path("prefix"))
	t.Run("systemd accepts the units", func(t *testing.T) { wantValidUnits(t, prefix) })
	r.useInstalled(prefix)
	r.refused("cotenant doctor", "does not load the plugin")
	r.sh("cotenant init >cotenant.patch && " + applyPatch)
	r.restartSlurm()
	r.startInstalledAgent(prefix)
	r.sh("cotenant doctor")

	user := r
	if os.Geteuid() == 0 {
		user = r.as(alice)
	}
	jobs := map[string]string{}
	for _, mode := range []string{"mps", "mig"} {
		jobs[mode] = user.submit("--gpu-share=25% --gpu-mode="+mode,
			"gpuload alloc=1G touch="+mode+" busy-until=upgraded && gpuload alloc=1G && ! gpuload alloc=30G")
	}
	r.awaitFiles("mps", "mig")
	install(t, prefix)
	must(t, r.KillAgents())
	r.startInstalledAgent(prefix)
	r.touch("upgraded")
	for mode, job := range jobs {
		r.want(r.finish(job, "COMPLETED"), "OUT_OF_MEMORY")
		if got := r.report(job).Allocations[0].Mode; string(got) != mode {
			t.Errorf("job %s ran in mode %s, not %s", job, got, mode)
		}
	}
	r.wantNothingLeft()

	uninstall := "make -C " + filepath.Dir(r.Products) + " uninstall PREFIX=" + prefix
	// Where doctor wraps its lines depends on the length of the sandbox's path.
	r.refused("set -o pipefail; "+uninstall+` 2>&1 | tr -s " \n" " "`, "sbatch and srun would fail")
	r.sh(applyPatch + " -R")
	r.restartSlurm()
	must(t, r.KillAgents())
	r.sh("%s", uninstall)
	if left := r.sh("find %s ! -type d -o -name '*cotenant*' -path '*/prefix/*'", prefix); left != "" {
		t.Errorf("left behind:\n%s", left)
	}
	r.sh("srun --gres=gpu:1 true")
}

// Slurm refuses Cores= that cover part of a socket or count threads.
func TestInitGivesOneNodeShardsThatSlurmAccepts(t *testing.T) {
	r := start(t, stockCluster, func(o *cluster.Options) { o.Nodes, o.MIGGPUs, o.CPUs, o.Sockets, o.Threads = 2, 1, 32, 2, 2 })
	first, second := r.NodeNames[0], r.NodeNames[1]
	r.sh(`cd ../etc && rm -f job_submit.lua
		sed -i -E 's/^GresTypes=.*/GresTypes=gpu/; s/ Gres=.*/ Gres=gpu:2/; /^(Pro|Epi)log=/d' slurm.conf
		for node in %s %s; do echo "NodeName=$node Name=gpu File=$COTENANT_SANDBOX/nodes/$node/driver/dev/nvidia[0-1]"; done >gres.conf`, first, second)
	must(t, r.Kill("slurmctld"))
	r.sh("rm -f ../state/node_state*")
	r.restartSlurm()

	// The host has one socket, so the inventory is that of a machine with two.
	r.sh(`sed -i '1s/$/ CPUs=4-7,20-23/' ../etc/gres.conf
		cotenantd inventory --node %s | tr -d ' \n' | sed -E 's/"sockets":[0-9]+/"sockets":2/; s/"near_sockets":[^]]*/"near_sockets":[1/g' >gpus.json
		cotenant init --inventory gpus.json >cotenant.patch && %s`, first, applyPatch)
	r.want(r.read("cotenant.patch"), "Cores=8-15", "-mig Count=8")
	r.restartSlurm()
	r.Stock, r.NodeNames = false, r.NodeNames[:1]
	must(t, r.StartAgents(t.Context()))
	r.NodeNames = []string{first, second}
	must(t, r.WriteFilterTable(t.Context()))

	r.wantNot(r.sh("cotenant doctor"), "warn gpu-cores", "warn filter-table")
	r.want(r.sh("scontrol show node %s", first), "(S:1)")
	r.wantNot(r.sh("cat ../log/slurmctld.log ../log/slurmd-%s.log; PATH=$PATH:/usr/sbin slurmd -G -N %[1]s", first), "error: gres", "error: Gres", "fatal")
	r.refused("srun --gpu-share=25% --gres-flags=enforce-binding gpuload alloc=1G alloc=30G", "OUT_OF_MEMORY")
	r.sh("srun --nodelist=%s --gres=gpu:1 gpuload alloc=30G", second)
	r.want(r.sh("cotenant init --inventory gpus.json"), "have all that cotenant needs")
}

func TestInstallKeepsTheSitesSettings(t *testing.T) {
	t.Parallel()
	root := t.TempDir()
	settings := root + "/etc/cotenant/cotenant.yaml"
	install(t, "/usr", "DESTDIR="+root)
	must(t, os.WriteFile(settings, []byte("mode: mps\n"), 0o644))
	install(t, "/usr", "DESTDIR="+root)
	if output, err := runMake(t, "uninstall", "PREFIX=/usr", "DESTDIR="+root); err != nil {
		t.Errorf("%v\n%s", err, output)
	}
	if text, _ := os.ReadFile(settings); string(text) != "mode: mps\n" {
		t.Errorf("the settings are now %q", text)
	}
	if output, err := runMake(t, "install", "PREFIX=here"); err == nil || !strings.Contains(output, "full path") {
		t.Errorf("a relative prefix: %v\n%s", err, output)
	}
}

func TestThePluginIsBuiltForTheSlurmOnPath(t *testing.T) {
	t.Parallel()
	prefix := t.TempDir()
	cmd := exec.Command("sh", "-ec", `install -D /bin/true $0/bin/sbatch; install -D /dev/null $0/include/slurm/spank.h
		echo '#define SLURM_VERSION_NUMBER 0x190b01' >$0/include/slurm/slurm_version.h
		PATH=$0/bin:$PATH env -u SLURM_CFLAGS -u MAKEFLAGS make --dry-run -C ../.. bin/spank_cotenant.so`, prefix)
	output, err := cmd.CombinedOutput()
	if err != nil || !strings.Contains(string(output), "for-slurm-25.11") || !strings.Contains(string(output), "-I"+prefix+"/include") {
		t.Errorf("%v\n%s", err, output)
	}
}

func wantValidUnits(t *testing.T, prefix string) {
	if _, err := exec.LookPath("systemd-analyze"); err != nil {
		t.Skip("this needs systemd-analyze")
	}
	units, _ := filepath.Glob(prefix + "/lib/systemd/system/*")
	output, err := exec.Command("systemd-analyze", append([]string{"verify", "--man=no"}, units...)...).CombinedOutput()
	if len(units) == 0 || err != nil || strings.Contains(string(output), "cotenant") {
		t.Errorf("%v: %v\n%s", units, err, output)
	}
}
