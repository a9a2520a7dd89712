#!/bin/sh
# What `make demo-torch` runs inside a sandbox: two PyTorch jobs on one emulated GPU, then their reports.
set -eu
export PYTHONDONTWRITEBYTECODE=1
python=$PWD/build/frameworks/torch script=$PWD/sandbox/frameworks/scenarios/train.py
cd "$COTENANT_SANDBOX"

heading() { printf '\n== %s\n' "$*"; }

submit() {
	name=$1 share=$2 options=$3
	echo "\$ sbatch -J $name --gpu-share=$share --wrap 'python train.py $options'"
	jobs="$jobs $(sbatch --parsable -J "$name" -o %j.out --gpu-share="$share" --wrap "'$python' '$script' $options")"
}

jobs=
heading "A private, real Slurm with one emulated A100. Two jobs train on it with real PyTorch."
submit large 75% "--batch 1024 --seconds 20"
submit small 25% "--batch 128 --pause 0.1 --seconds 20"

until [ "$(cat ./*.out 2>/dev/null | grep -c '"training"')" -ge 2 ] || [ -z "$(squeue -h)" ]; do sleep 0.5; done
sleep 5 # for a few samples of both
heading "cotenant status"
cotenant status
while [ -n "$(squeue -h)" ]; do sleep 0.5; done

for job in $jobs; do
	heading "What job $job printed"
	cat "$job.out"
	heading "cotenant report $job"
	cotenant report "$job"
done
printf '\nPyTorch and Slurm are real. The GPU figures are emulated, and the tensors hold no real results.\n'
for job in $jobs; do
	grep -q '"trained"' "$job.out"
done
