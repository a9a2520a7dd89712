#!/bin/bash
# Measures how MIG jobs fare in Slurm's queue, on a real Slurm with emulated GPUs. docs/benchmarks.md has the method.
#
#   bench.sh backlog   the compute at work, and the requeues, under a backlog of mixed jobs
#   bench.sh cancel    how many jobs run that are cancelled just as they are sent back
set -euo pipefail

self=$(realpath "$0")
sandbox=${SANDBOX:-$(dirname "$self")/../../bin/cotenant-sandbox}
read -ra flags <<<"${SANDBOX_FLAGS-}"
nodes=${NODES:-2} gpus=${GPUS:-4}

enter_work() {
	mkdir "$COTENANT_SANDBOX/work"
	cd "$COTENANT_SANDBOX/work"
}

await_empty_queue() {
	while [[ $(squeue --noheader) ]]; do sleep 2; done
}

backlog() {
	local jobs=${JOBS:-500} sizes=(1 1 1 1 1 2 2 2 4 4) i
	enter_work
	cat >job <<-'END'
		#!/bin/bash
		began=$EPOCHREALTIME
		slices=$(gpuload info idle=20s | grep -oP 'MIG \K\d+(?=g)')
		echo "$began $EPOCHREALTIME $slices ${SLURM_RESTART_COUNT:-0}" >>runs
	END
	RANDOM=1
	for ((i = 0; i < jobs; i++)); do
		sbatch --quiet --gres=shard:"${sizes[RANDOM % 10]}" --output=/dev/null job
	done
	await_empty_queue
	# The backlog lasts from the first start to the last. No packer can use more than a GPU's seven compute slices.
	awk -v jobs="$jobs" -v most=$((7 * nodes * gpus)) -v busy="$(cut -d' ' -f2 /proc/loadavg)" '
		NR == FNR { if (!first || $1 < first) first = $1; if ($1 > last) last = $1; next }
		{ ran++; requeues += $4; used += $3 * (($2 < last ? $2 : last) - $1) }
		END {
			printf "%d of %d jobs ran. %.1f%% of the compute slices were at work for %.0f s, with %d requeues (emulated GPUs; load average %s)\n",
				ran, jobs, 100 * used / (most * (last - first)), last - first, requeues, busy
			exit ran != jobs
		}' runs runs
}

# Every job is sent back, since the GPU's journal is damaged. The agent's scontrol cancels it between
# the agent's last look and the requeue, or just after the requeue.
cancel() {
	local jobs=${JOBS:-200} journal real
	enter_work
	srun --quiet --gres=shard:1 true
	journal=$(echo "$COTENANT_SANDBOX"/nodes/*1/run/*.mig) real=$(command -v scontrol)
	cotenant-sandbox agent kill
	echo '{' >"$journal"
	cat >"$COTENANT_SANDBOX/bin/scontrol" <<-END
		#!/bin/bash
		[[ \$1 == requeue ]] || exec "$real" "\$@"
		job=\${*: -1}
		echo "\$job" >>"$PWD/cancelled"
		((\${job##*_} % 4 == 0)) || scancel "\$job"
		"$real" "\$@"
		((\${job##*_} % 4 != 0)) || scancel "\$job"
	END
	chmod +x "$COTENANT_SANDBOX/bin/scontrol"
	cotenant-sandbox agent start
	touch cancelled ran
	sbatch --quiet --array=1-"$jobs" --gres=shard:1 --output=/dev/null --wrap='echo >>ran'
	until (($(sort -u cancelled | wc -l) >= jobs)); do sleep 1; done
	rm "$journal"
	srun --quiet --gres=shard:1 true
	await_empty_queue
	echo "$(wc -l <ran) of $jobs jobs ran that were cancelled as they were sent back (load average $(cut -d' ' -f2 /proc/loadavg))"
	[[ ! -s ran ]]
}

case ${1-} in
backlog) "$sandbox" run --nodes "$nodes" --gpus "$gpus" --cpus $((16 * gpus)) --set mode=mig "${flags[@]}" -- "$self" in-backlog ;;
cancel) "$sandbox" run --gpus 1 --cpus 16 --set mode=mig --set mig.batch_wait=0 --no-coscheduler "${flags[@]}" -- "$self" in-cancel ;;
in-backlog) backlog ;;
in-cancel) cancel ;;
*)
	echo "usage: $0 backlog|cancel" >&2
	exit 2
	;;
esac
