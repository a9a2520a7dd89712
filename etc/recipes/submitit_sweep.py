"""A sweep with submitit, four trials to a GPU."""

import os

import submitit


def trial(learning_rate: float) -> str:
    return f"lr={learning_rate} ran on {os.environ['COTENANT_SHARE']} of a GPU"


executor = submitit.AutoExecutor(folder="sweep", cluster="slurm")
# Leave out --gpu-grow: submitit takes a job that has gone back to the queue for a failed one.
executor.update_parameters(timeout_min=60, gpus_per_node=1, slurm_additional_parameters={"gpu-share": "25%"})
for job in executor.map_array(trial, [0.1, 0.01]):
    print(job.result())
