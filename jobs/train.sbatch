#!/bin/bash
# sbatch jobs/train.sbatch GRAPH -o RUN [flags of biggae train]
# GRAPH and RUN must be on shared storage. Do not pass --overwrite: a requeue would start again.
# It runs a rank for each GPU. sbatch's own flags replace those below, as in
#     sbatch --nodes=1 --gres=gpu:4 --mem=200G jobs/train.sbatch …
#     RANKS_PER_NODE=2 sbatch --gres=none jobs/train.sbatch …
#SBATCH --job-name=biggae
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:1
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -uo pipefail

ranks=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export OMP_NUM_THREADS=$((SLURM_CPUS_PER_TASK > ranks ? SLURM_CPUS_PER_TASK / ranks : 1))
# Without it, ranks may read their dead forerunners' addresses after a restart.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# torchrun kills its ranks 30 s after SIGTERM, which a large checkpoint may outlast.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}

# Some versions of srun do not inherit --cpus-per-task. Jobs that share a node need their own ports.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$ranks" --max-restarts 3 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
    --rdzv-endpoint "$head_node:${RENDEZVOUS_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    -m biggae train "$@" &
job=$!

# USR1 warns of the time limit: checkpoint, then queue again. On pre-emption Slurm itself sends
# SIGTERM to the ranks and requeues; this script only has to outlive their checkpoint.
out_of_time() {
    scancel --signal=TERM "$SLURM_JOB_ID"
    wait "$job" || scontrol requeue "$SLURM_JOB_ID"
    exit
}
trap out_of_time USR1
trap 'wait "$job"; exit' TERM
wait "$job"
