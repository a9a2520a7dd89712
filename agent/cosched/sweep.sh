#!/bin/bash
# Times one sweep of light tasks that each ask for a whole GPU, on stock Slurm and under one_gpu: auto.
# Both sides have two emulated GPUs, a core for each shard, and no history. docs/benchmarks.md has the method.
set -euo pipefail

self=$(realpath "$0")
sandbox=$(dirname "$self")/../../bin/cotenant-sandbox
tasks=${TASKS:-48}
seconds=${TASK_SECONDS:-10}
read -ra flags <<<"--cpus 16 ${SANDBOX_FLAGS-}"

# Prints the seconds from submission to the end of the last task. A task's work is fixed, so a neighbour
# makes it longer: a kernel of 10 ms in every 100 ms.
inside() {
	mkdir "$COTENANT_SANDBOX/work"
	cd "$COTENANT_SANDBOX/work"
	printf 'start_us,dur_us,kind\n' >task.csv
	for ((i = 0; i < 10 * seconds; i++)); do
		echo "$((i * 100000 + 90000)),10000,compute" >>task.csv
	done
	sbatch --quiet --wait --output=/dev/null --wrap=true # a new slurmctld starts no batch job for its first seconds
	local began=$EPOCHREALTIME
	sbatch --quiet --requeue --gres=gpu:1 --array="1-$tasks" --output=%a.out \
		--wrap='gpuload alloc=4G replay=task.csv >/dev/null && date +ended\ %s.%N' 2>/dev/null
	while [[ $(squeue --noheader) ]]; do sleep 1; done
	awk -v tasks="$tasks" -v began="$began" '$1 == "ended" { ran++; if ($2 > last) last = $2 }
		END { if (ran != tasks) { print "only " ran " tasks completed" >"/dev/stderr"; exit 1 }; printf "%.1f\n", last - began }' ./*.out
}

if [[ ${1-} == inside ]]; then
	inside
	exit
fi
stock=$("$sandbox" run "${flags[@]}" --stock -- "$self" inside)
ours=$("$sandbox" run "${flags[@]}" --set 'policies=[{partition: gpu, one_gpu: auto}]' -- "$self" inside)
awk -v tasks="$tasks" -v seconds="$seconds" -v stock="$stock" -v ours="$ours" 'BEGIN {
	printf "%d tasks of %d s each, from submission to the last end (real Slurm, emulated GPUs)\n", tasks, seconds
	printf "stock          %6.1f s\none_gpu: auto  %6.1f s, which is %.0f%% of that\n", stock, ours, 100 * ours / stock }'
