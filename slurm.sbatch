#!/bin/bash
# Runs `dvc repro` on every node of a Slurm job. Before the time limit it saves and goes back into the queue.
# With the environment active, in the project's folder:
#
#     sbatch slurm.sbatch                                    # options for sbatch replace those below
#     sbatch --nodes=8 --partition=gpu slurm.sbatch train    # what follows the name goes to `dvc repro`
#
# Leave runtime.nodes and runtime.processes at auto. Raise the 600 seconds if a step and a checkpoint take longer.

#SBATCH --job-name=reelmill
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --gpus-per-node=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

set -u

# The pipe stays open until the last worker has saved and gone, which may be long after DVC itself.
exec {output}> >(cat)
relay=$!
dvc repro "$@" >&"$output" 2>&1 &
dvc=$!
exec {output}>&-

out_of_time=false
trap 'out_of_time=true; kill -TERM "$dvc" 2>/dev/null' USR1

# A signal ends a wait early.
while wait "$dvc"; status=$?; kill -0 "$dvc" 2>/dev/null; do :; done
while kill -0 "$relay" 2>/dev/null; do sleep 0.2; done

if $out_of_time && ((status != 0)); then
    echo "The time limit is near, so job $SLURM_JOB_ID goes back into the queue."
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
