#!/bin/sh
# Four ranks on two nodes, for Slurm: sbatch train.sbatch python train.py
#
# Slurm passes on your environment, so activate the one with Roundel first. The nodes must share
# your home folder, or you must export a secret ROUNDEL_JOB_TOKEN. For GPUs, add --gpus-per-node=2.

#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --time=1:00:00

# Otherwise each rank would start a compute thread for every core that it can see.
export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"

# Some versions of srun do not inherit --cpus-per-task.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 "$@"
