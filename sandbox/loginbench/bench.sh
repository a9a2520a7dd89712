#!/bin/bash
# Times avail, explain and top beside sinfo and squeue, on a real slurmctld with many nodes and jobs.
# The nodes are powered down and the jobs held, but each has what one real node and job have published.
set -euo pipefail

self=$(realpath "$0")
nodes=${NODES:-1000} jobs=${JOBS:-20000} rounds=${ROUNDS:-5}

fill() {
	local real extra comment job
	real=$(sinfo --noheader --states=idle --Node --format=%N | grep -v '^made')
	job=$(sbatch --parsable --nodelist="$real" --gres=shard:2 --output=/dev/null --wrap='gpuload --gap=5ms alloc=1G busy=10m')
	until comment=$(squeue --noheader --jobs="$job" --Format=admin_comment:) && [[ $comment == *cotenant-live*kern=* ]]; do sleep 1; done
	extra=$(scontrol show node "$real" | sed -n 's/^ *Extra=//p')
	scancel "$job"
	scontrol update NodeName="made[1-$nodes]" Extra="$extra"
	# A change to an array's task gives it a record of its own, as a job that was submitted by itself has.
	array=$(sbatch --parsable --hold --array=0-"$jobs" --gres=shard:2 --output=/dev/null --wrap=true)
	for ((first = 1; first <= jobs; first += 500)); do
		scontrol update JobId="${array}_[$first-$((first + 499 < jobs ? first + 499 : jobs))]" AdminComment="$comment"
	done
	scancel "${array}_0"
	echo "$(scontrol show node | grep -c 'Extra={') nodes and $(squeue --noheader | wc -l) jobs. A job's figures take ${#comment} bytes, and a node's offer ${#extra}."
}

# Prints a row for one run of a command, which must print what is wanted.
timed() {
	local TIMEFORMAT="$1 %R %U %S" want=$2 command=$3
	{ time bash -c "$command" >output 2>&1 || true; } 2>&1
	grep -q -- "$want" output || { echo "$command did not print $want, but: $(tail -n 3 output)" >&2 && exit 1; }
}

median() { sort -g | awk '{ all[NR] = $1 } END { print all[int((NR + 1) / 2)] }'; }

inside() {
	mkdir "$COTENANT_SANDBOX/work"
	cd "$COTENANT_SANDBOX/work"
	fill
	for ((round = 0; round < rounds; round++)); do
		timed sinfo+squeue JobHeldUser 'sinfo && squeue'
		timed avail "of $((8 * nodes + 8))" 'cotenant avail'
		timed explain 'on hold' "cotenant explain ${array}_$jobs"
		timed top "made$nodes " 'cotenant top --all --once'
	done >timings
	echo "Medians of $rounds rounds (load average $(cut -d' ' -f1 /proc/loadavg))"
	for name in sinfo+squeue avail explain top; do
		printf '%-13s %5.2f s, and %5.2f s of CPU outside slurmctld\n' "$name" \
			"$(awk -v name="$name" '$1 == name { print $2 }' timings | median)" "$(awk -v name="$name" '$1 == name { print $3 + $4 }' timings | median)"
	done
}

if [[ ${1-} == inside ]]; then
	inside
else
	"$(dirname "$self")/../../bin/cotenant-sandbox" run --gpus 8 --cpus 64 --no-coscheduler \
		--slurm-conf "NodeName=made[1-$nodes] State=CLOUD CPUs=64 RealMemory=512000" \
		--slurm-conf PrivateData=cloud --slurm-conf "MaxArraySize=$((jobs + 1))" --slurm-conf "MaxJobCount=$((2 * jobs + 10))" -- "$self" inside
fi
