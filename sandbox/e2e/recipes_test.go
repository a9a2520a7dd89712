package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"cotenant/sandbox/emu/emutest"
)

func recipe(t *testing.T, name string) string {
	text, err := os.ReadFile(filepath.Join("../../etc/recipes", name))
	must(t, err)
	return string(text)
}

// onDemandArguments prints sbatch's arguments for each choice of the form, as Open OnDemand renders them.
const onDemandArguments = `
require "erb"; require "yaml"
YAML.load_file("ondemand-form.yml")["attributes"]["gpu_share"]["options"].each do |_, gpu_share|
  puts YAML.safe_load(ERB.new(File.read("ondemand-submit.yml.erb"), trim_mode: "-").result(binding))["script"]["native"].join(" ")
end`

// spawnerOptions prints what batchspawner would put on its last #SBATCH line.
const spawnerOptions = `
from types import SimpleNamespace
c = SimpleNamespace(JupyterHub=SimpleNamespace(), SlurmSpawner=SimpleNamespace())
exec(open("jupyterhub_config.py").read(), {"get_config": lambda: c})
print(c.SlurmSpawner.options_from_form({"gpu": ["half"]})["options"])`

const fillsNineTenths = `#!/bin/sh
total=$(gpuload info | sed -n 's/.*total_bytes=\([0-9]*\).*/\1/p' | head -n 1)
gpuload alloc=$((total / 1048576 * 9 / 10))M >/dev/null && echo "$@" of $((total >> 30))G
`

func TestRecipes(t *testing.T) {
	tools := os.Getenv("COTENANT_RECIPE_TOOLS")
	if tools == "" {
		t.Skip("make test-recipes runs this")
	}
	r := start(t, withAccounting, set("policies=[{partition: class, one_gpu: 50%}]"), slurmConf("PartitionName=class Nodes=ALL"))
	r.write("holds", holds)
	for _, name := range []string{"ondemand-form.yml", "ondemand-submit.yml.erb", "jupyterhub_config.py", "submitit_sweep.py", "Snakefile", "vllm.sbatch"} {
		r.write(name, recipe(t, name))
	}
	batch := func(r *rig, options, script string) string {
		return strings.TrimSpace(r.finish(r.submit(options, script), "COMPLETED"))
	}
	for name, try := range map[string]func(*rig){
		"Open OnDemand": func(r *rig) {
			r.write("render.rb", onDemandArguments)
			var got []string
			for options := range strings.Lines(r.sh("%s/ruby render.rb", tools)) {
				got = append(got, batch(r, "--export=NONE "+options, "./holds"))
			}
			r.want(strings.Join(got, " "), "0.25/1 0.5/1 1/1 ", "/1 cpu") // auto's share depends on the jobs before it
		},
		"batchspawner": func(r *rig) {
			r.write("render.py", spawnerOptions)
			r.write("notebook", "#!/bin/bash\n#SBATCH --output=%j.out\n#SBATCH --job-name=spawner-jupyterhub\n#SBATCH --export=PATH,SLURM_CONF\n"+
				"#SBATCH --get-user-env=L\n#SBATCH --gres=gpu:1\n#SBATCH "+r.sh("%s/python render.py", tools)+"\nset -euo pipefail\nsrun ./holds\n")
			r.want(r.finish(r.sh("sbatch --parsable <notebook"), "COMPLETED"), "0.5/1")
		},
		"submitit": func(r *rig) {
			r.want(r.sh("%s/python submitit_sweep.py", tools), "lr=0.1 ran on 0.25", "lr=0.01 ran on 0.25")
			r.sh(`sed 's/slurm_additional_parameters={.*}/slurm_partition="class"/' submitit_sweep.py >unchanged.py`)
			r.want(r.sh("%s/python unchanged.py", tools), "lr=0.1 ran on 0.5")
		},
		"Snakemake": func(r *rig) {
			r.sh("USER=$(id -un) snakemake --slurm --jobs 1 --default-resources slurm_partition=gpu slurm_account=root")
			r.want(r.read("model.txt"), "trained on 0.25")
			r.want(batch(r, "--export=ALL --gpus=1 --ntasks-per-gpu=1 --cpus-per-gpu=2 --mem=1000 --gpu-share=25%",
				"srun -n1 --cpu-bind=q --cpus-per-gpu=2 ./holds"), "0.25/1")
		},
		"Nextflow": func(r *rig) {
			options := regexp.MustCompile(`clusterOptions = '(.*)'`).FindStringSubmatch(recipe(r.t, "nextflow.config"))[1]
			r.want(batch(r, "-J nf-train --no-requeue --signal B:USR2@30 -c 2 -t 01:00:00 --mem 1024M "+options, "./holds"), "0.25/1")
		},
		"vLLM": func(r *rig) {
			r.write("vllm", fillsNineTenths)
			job := r.sh("%s", "PATH=$PWD:$PATH sbatch --parsable -o %j.out vllm.sbatch model 2>/dev/null")
			r.want(r.finish(job, "COMPLETED"), "serve model --gpu-memory-utilization 0.9", "of 29G")
		},
	} {
		t.Run(name, func(t *testing.T) { try(r.in(t)) })
	}
}

func TestLimitsSurviveACleanContainer(t *testing.T) {
	home := emutest.NVIDIA(t, "apptainer")
	r := start(t, set("mode=mps")).as(0)
	here := strings.NewReplacer("/usr/lib/cotenant", r.Path("bin"), "/run/cotenant", r.RunDir(r.NodeNames[0]), "/usr/share/cotenant/recipes", r.work)
	r.write("apptainer-env.sh", here.Replace(recipe(t, "apptainer-env.sh")))
	r.write("lines", here.Replace(recipe(t, "apptainer.conf"))+"bind path = "+r.Path("etc")+":/etc/cotenant\n")
	r.sh("cat %s/etc/apptainer/apptainer.conf lines >apptainer.conf", home)
	r.sh("mkdir -p image/{usr,etc,proc,sys,dev,tmp,var/tmp,root,.singularity.d/env} && cp -P /bin /lib /lib64 image/ 2>/dev/null; cp %s image/", r.Path("bin", "gpuload"))
	r.touch("image/.singularity.d/env/99-base.sh") // as every built image has
	run := func(options string) string {
		return fmt.Sprintf(`env - PATH="$PATH" %s/bin/apptainer --config apptainer.conf exec --no-privs --no-mount tmp,home,cwd --pwd / --bind /usr,%s --env LD_LIBRARY_PATH=%s %s image /gpuload`,
			home, r.machine().Dir(), r.machine().LibDir(), options)
	}
	if output, err := r.try("%s/bin/apptainer exec --no-privs --no-mount tmp,home,cwd --pwd / --bind /usr image /gpuload --help", home); err != nil {
		t.Skipf("Apptainer cannot start a container here:\n%s", output)
	}
	for _, options := range []string{"", "--cleanenv --pid"} {
		r.refused("srun --gres=shard:2 "+run(options)+" info alloc=18G alloc=2G", "mps=1", "held_bytes=19327352832", "cotenant: out of GPU memory")
	}
	r.wantNot(r.sh("srun --gres=gpu:1 %s alloc=70G", run("--cleanenv")), "cotenant")
}
