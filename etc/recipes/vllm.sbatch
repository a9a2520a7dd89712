#!/bin/bash
#SBATCH --job-name=vllm
#SBATCH --gpu-share=20G
# Usage: sbatch vllm.sbatch MODEL
# vLLM sizes its cache by the GPU's memory, and in a share it sees the share's. So 0.9 is 90% of that.
# Other jobs share the node, so each takes a port of its own, and listens only there.
port=$((20000 + SLURM_JOB_ID % 10000))
echo "serving on $SLURMD_NODENAME, at 127.0.0.1:$port"
exec vllm serve "$1" --gpu-memory-utilization 0.9 --host 127.0.0.1 --port "$port"
