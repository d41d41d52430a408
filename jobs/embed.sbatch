#!/bin/bash
# sbatch jobs/embed.sbatch RUN -o OUTPUT [flags of biggae embed]
# Several ranks write a folder of parts, and one writes a file. RUN and OUTPUT must be on shared
# storage. Ranks are chosen as in train.sbatch. A requeue begins again, since OUTPUT appears whole.
#SBATCH --job-name=biggae-embed
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:1
#SBATCH --mem=64G
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

ranks=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
export OMP_NUM_THREADS=$((SLURM_CPUS_PER_TASK > ranks ? SLURM_CPUS_PER_TASK / ranks : 1))
read -r head_node < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$ranks" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
    --rdzv-endpoint "$head_node:${RENDEZVOUS_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    -m biggae embed "$@"
