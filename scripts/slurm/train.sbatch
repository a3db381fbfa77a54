#!/bin/bash
# Submit from the repository's root, with the environment active. The arguments are those of
# train_openfold.py, and sbatch's own options override the lines below:
#
#   sbatch --nodes=4 scripts/slurm/train.sbatch MMCIF ALIGNMENTS TEMPLATES RUN 2021-10-10 --max_steps 90000
#
# After a crash or a hang the job goes on from its last checkpoint, up to OPENFOLD_RETRIES times.
#
#SBATCH --job-name=openfold
#SBATCH --nodes=2
# One task for each GPU: keep the next two numbers equal. --gpus-per-task would hide a node's
# other GPUs from NCCL.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# Five minutes before the limit, the ranks save a checkpoint and the job requeues itself.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

# The trainer reads the numbers of nodes and ranks from SLURM. When a rank dies, the others get
# --wait seconds to save and to name it. Some versions of srun do not inherit --cpus-per-task.
exec python -m openfold.cli.supervise --retries "${OPENFOLD_RETRIES:-3}" \
    srun --kill-on-bad-exit=0 --wait=120 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    python train_openfold.py --resume_from_ckpt auto "$@"
