#!/bin/bash
# sbatch scripts/train.slurm OUT_DIR config/xsa_1p4b.py [--key=value ...]
# Submit with the project's environment active. OUT_DIR must be shared by all nodes.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

out_dir=${1:?usage: sbatch scripts/train.slurm OUT_DIR CONFIG [--key=value ...]}
shift
mkdir -p "$out_dir" && rm -f "$out_dir/STOP" "$out_dir/.training"

# The early warning reaches only this shell. A file carries it on, past srun and torchrun.
warned=
trap 'warned=1; touch "$out_dir/STOP"' USR1

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# Once one node is done, the others get two minutes to follow.
# shellcheck disable=SC2016  # each node expands these for itself
srun --kill-on-bad-exit=0 --wait=120 bash -c 'exec torchrun --node_rank="$SLURM_NODEID" \
    --nproc_per_node="$SLURM_GPUS_ON_NODE" "$@"' torchrun \
    --nnodes="$SLURM_NNODES" --master_addr="$head" --master_port="${PORT:-29500}" \
    -m xsagpt.train "$@" --out_dir="$out_dir" &
job=$!
wait "$job"
status=$?
if [ -n "$warned" ]; then  # the signal cut the first wait short
    wait "$job"
    status=$?
    [ "$status" -eq 0 ] || scontrol requeue "$SLURM_JOB_ID"
elif [ "$status" -ne 0 ] && [ -e "$out_dir/.training" ]; then
    # The run removes that file when it ends on purpose, so a node or a process has died.
    # Try again, but only three times from one checkpoint.
    saved=("$out_dir"/checkpoints/step-*[0-9])
    crash="job $SLURM_JOB_ID, from ${saved[-1]##*/}"
    echo "$crash" >> "$out_dir/.crashes"
    if [ "$(grep -cxF "$crash" "$out_dir/.crashes")" -le 3 ]; then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "error: four crashes without a new checkpoint; the job is not requeued" >&2
    fi
fi
exit "$status"
