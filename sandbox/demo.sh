#!/bin/sh
# Runs a job beside a greedy neighbour, first on Slurm's own shards and then with cotenant.
# Usage: demo.sh [SECONDS], for which the job computes.
set -eu
seconds=${1:-6}

if [ -z "${DEMO_SIDE-}" ]; then
	sandbox="$(dirname "$0")/../bin/cotenant-sandbox"
	cat <<-EOF
		Two jobs share one emulated A100 of 80 GB, on a private, real Slurm.
		  greedy  asks for a quarter (--gres=shard:2), then takes all the memory it can and runs eight busy processes.
		  train   asks for three quarters (--gres=shard:6), computes for $seconds s, and then needs 50 GiB.
	EOF
	printf "\n== On Slurm's own shards\n"
	DEMO_SIDE=stock "$sandbox" run --stock --gpus 1 --cpus 16 -- "$0" "$seconds"
	printf '\n== With cotenant, as it is installed\n'
	DEMO_SIDE=cotenant "$sandbox" run --gpus 1 --cpus 16 -- "$0" "$seconds"
	printf '\nThe GPU figures are emulated. To try your own jobs: eval "%s(bin/cotenant-sandbox up --cpus 16)"\n' '$'
	exit
fi

cd "$COTENANT_SANDBOX"
submit() { sbatch --parsable -J "$1" -o "$1.out" --gres="shard:$2" --wrap "$3"; }
running() { [ -n "$(squeue -h -j "$1")" ]; }
# figure NAME FILE prints the last value that gpuload gave for NAME.
figure() { sed -n "s/.* $1=\([0-9.]*\).*/\1/p" "$2" | tail -n 1; }

# Every context is made before the memory is taken, so that both sides get as far as computing.
# shellcheck disable=SC2016 # for the job's shell
greedy=$(submit greedy 2 'for i in 1 2 3 4 5 6 7 8; do gpuload touch=ready$i wait=go busy-until=done & done
	gpuload touch=ready9 wait=take fill touch=go wait=done >taken; wait')
train=$(submit train 6 "gpuload touch=ready0 wait=go busy=${seconds}s touch=computed wait=looked alloc=50G")
await() { until [ -e "$1" ] || ! running "$greedy" || ! running "$train"; do sleep 0.2; done; }
for i in 0 1 2 3 4 5 6 7 8 9; do await "ready$i"; done
touch take
await computed
[ "$DEMO_SIDE" = stock ] || cotenant status >snapshot
touch looked
while running "$train"; do sleep 0.2; done
touch "done"
while running "$greedy"; do sleep 0.2; done

awk -v taken="$(figure held_bytes taken)" -v time="$(figure share train.out)" 'BEGIN {
	printf "greedy took %.1f GiB.\ntrain had %.0f%% of the time of the GPU, ", taken / 2^30, 100 * time }'
if grep -q '^alloc.* held_bytes=53687091200' train.out; then
	echo "got its 50 GiB and completed."
else
	echo "and then failed: $(tail -n 1 train.out)"
fi
[ "$DEMO_SIDE" != stock ] || exit 0

printf '\ngreedy was told:\n'
grep '^cotenant:' greedy.out
printf '\n$ cotenant status\n'
cat snapshot
printf '\n$ cotenant report %s\n' "$train"
cotenant report "$train"
