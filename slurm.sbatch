#!/bin/bash
# Runs `dvc repro` on every node of a Slurm job. Before the time limit it saves and goes back into the queue.
# With the environment active, in the project's folder:
#
#     bash slurm.sbatch submit --nodes=8 --partition=gpu     # scans and curates in a job without GPUs, then the rest
#     sbatch --nodes=8 --partition=gpu slurm.sbatch train    # one job; what follows the name goes to `dvc repro`
#
# Options for sbatch replace those below. For the job without GPUs, give them as CPU_OPTIONS="--partition=cpu".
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

if [[ ${1-} == submit ]]; then
    shift
    without_gpus=$(mktemp) || exit
    trap 'rm -f "$without_gpus"' EXIT
    grep -vE '^#SBATCH +(--gpus|--gres|-G)' "$0" >"$without_gpus"
    read -ra cpu_options <<<"${CPU_OPTIONS-}"
    curation=$(sbatch --parsable --nodes=1 ${cpu_options[@]+"${cpu_options[@]}"} "$without_gpus" curate) || exit
    curation=${curation%%;*}
    echo "Job $curation scans and curates. The GPUs are taken once it has succeeded."
    sbatch --dependency="afterok:$curation" --kill-on-invalid-dep=yes "$@" "$0" && exit
    scancel "$curation"
    exit 1
fi

# The pipe stays open until the last worker has saved and gone, which may be after DVC itself.
exec {output}> >(trap '' TERM; cat)
relay=$!
dvc repro "$@" >&"$output" 2>&1 &
dvc=$!
exec {output}>&-

stopping=false out_of_time=false
trap 'stopping=true out_of_time=true' USR1
# Slurm sends this to cancel or preempt. If the script ended at once, the workers would be killed as they save.
trap 'stopping=true' TERM

while kill -0 "$dvc" 2>/dev/null; do
    # Its stage, so that DVC gives up its locks. On another node it could not tell that they are stale.
    if $stopping; then pkill -TERM -P "$dvc"; fi
    sleep 1
done
wait "$dvc"
status=$?
while kill -0 "$relay" 2>/dev/null; do sleep 0.2; done

if $out_of_time && ((status != 0)); then
    echo "The time limit is near, so job $SLURM_JOB_ID goes back into the queue."
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
