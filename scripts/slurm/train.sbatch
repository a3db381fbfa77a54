#!/bin/bash
# Submit from the repository's root, with the environment active. The arguments are those of
# train_openfold.py, and sbatch's own options override the lines below:
#
#   sbatch --nodes=4 scripts/slurm/train.sbatch MMCIF ALIGNMENTS TEMPLATES RUN 2021-10-10 --max_steps 90000
#
#SBATCH --job-name=openfold
#SBATCH --nodes=2
# One task for each GPU: keep the next two numbers equal.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# Five minutes before the limit, the ranks save a checkpoint and the job requeues itself.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

# The trainer reads the numbers of nodes and ranks from SLURM. Some versions of srun do not
# inherit --cpus-per-task.
exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    python train_openfold.py --resume_from_ckpt auto "$@"
