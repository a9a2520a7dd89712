#!/bin/bash
# Measures the co-scheduler on a real Slurm with emulated GPUs. docs/benchmarks.md has the method.
#
#   bench.sh packing   the same workload on stock Slurm, at its first submission, and at its second
#   bench.sh queue     one pass over 10,000 pending jobs
#   bench.sh arrays    one read of a queue with 300,000 pending tasks that want no GPU
set -euo pipefail

self=$(realpath "$0")
sandbox=$(dirname "$self")/../../bin/cotenant-sandbox
read -ra flags <<<"${SANDBOX_FLAGS-}"
shape=(--nodes 3 --gpus 1 --cpus 8 "${flags[@]}")

# Every order of three heavy and three light jobs would take too long. These are all those with a
# heavy job first and a light one last, so none is picked for its result.
read -ra orders <<<"${ORDERS:-HHHLLL HHLHLL HHLLHL HLHHLL HLHLHL HLLHHL}"

# Each job has 8 s of work when alone: kernels of 20 ms, back to back or one in ten.
write_jobs() {
	printf 'start_us,dur_us,kind\n' | tee H.csv >L.csv
	for ((i = 0; i < 400; i++)); do
		echo "$((i * 20000)),20000,compute" >>H.csv
		((i % 10 != 9)) || echo "$((i * 20000)),20000,compute" >>L.csv
	done
}

# Prints the mean seconds from submission to the end, and how many GPUs held two heavy jobs.
submit() {
	local order=$1 request=$2 i kind
	rm -f ./*.out
	for ((i = 0; i < ${#order}; i++)); do
		kind=${order:i:1}
		sbatch --quiet --job-name="$kind" "$request" --output=%j.out \
			--wrap="gpuload alloc=30G replay=$kind.csv >/dev/null && echo $kind \$SLURMD_NODENAME $EPOCHREALTIME \$(date +%s.%N)"
	done
	while [[ $(squeue --noheader) ]]; do sleep 1; done
	awk -v jobs=${#order} '/^[HL] / { ran++; seconds += $4 - $3; if ($1 == "H" && heavy[$2]++) pairs++ }
		END { if (ran != jobs) exit 1; printf "%.1f %d ", seconds / jobs, pairs }' ./*.out
}

inside() {
	mkdir "$COTENANT_SANDBOX/work"
	cd "$COTENANT_SANDBOX/work"
	write_jobs
	srun --quiet --nodes=3 true # a new slurmctld starts no batch job for its first seconds
	sbatch --quiet --wait --output=/dev/null --wrap=true
	for round in $(seq "$3"); do
		submit "$1" "$2"
		((round == $3)) || until (($(grep -shc '^pattern/[0-9]*/[HL]\s.*use=' "$COTENANT_SANDBOX/pack/users/$UID") + 0 == 2)); do sleep 1; done
		sleep 1
	done
}

one_order() {
	local stock ours
	stock=$("$sandbox" run "${shape[@]}" --stock -- "$self" inside "$1" --gres=shard:4 1)
	ours=$("$sandbox" run "${shape[@]}" -- "$self" inside "$1" --gres=shard:4 2)
	echo "$1 $stock$ours"
}

# Emulated kernels take no CPU, so three clusters can run at once.
packing() {
	echo "Mean seconds from submission to end, and in brackets the GPUs with two heavy jobs (emulated GPUs)"
	printf '%s\n' "${orders[@]}" | xargs -n 1 -P 3 "$self" order | sort | awk 'BEGIN { printf "%-8s %10s %10s %10s\n", "order", "stock", "first", "second" }
		{ printf "%-8s", $1; for (i = 2; i <= 6; i += 2) { printf " %6.1f (%d)", $i, $(i + 1); sum[i] += $i; sum[i + 1] += $(i + 1) }; print "" }
		END { printf "%-8s", "all"; for (i = 2; i <= 6; i += 2) printf " %6.1f (%d)", sum[i] / NR, sum[i + 1]; print "" }'
}

fill_queue() {
	for i in {1..10}; do
		sbatch --quiet --hold --array=1-1000 --gres=shard:$((1 + i % 4)) --output=/dev/null --wrap=true
	done
	cotenantd coschedule --dry-run | tail -n 1
}

# The peak is that of the largest process: the co-scheduler, squeue or scontrol.
fill_arrays() {
	for _ in 1 2 3; do
		sbatch --quiet --hold --array=1-100000 --output=/dev/null --wrap=true
	done
	sbatch --quiet --hold --gres=shard:1 --output=/dev/null --wrap=true
	python3 -c 'import os, resource, subprocess
print(subprocess.check_output(["cotenantd", "coschedule", "--dry-run"], text=True).splitlines()[-1])
print(f"Peak memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024:.0f} MiB (load average {os.getloadavg()[0]:.1f})")'
}

case ${1-} in
arrays) "$sandbox" run "${shape[@]}" --slurm-conf MaxArraySize=100001 --slurm-conf MaxJobCount=400000 -- "$self" fill-arrays ;;
fill-arrays) fill_arrays ;;
packing) packing ;;
queue) "$sandbox" run --nodes 4 --gpus 8 --cpus 64 --slurm-conf MaxJobCount=20000 "${flags[@]}" -- "$self" fill-queue ;;
order) one_order "$2" ;;
inside) inside "${@:2}" ;;
fill-queue) fill_queue ;;
*)
	echo "usage: $0 packing|queue|arrays" >&2
	exit 2
	;;
esac
