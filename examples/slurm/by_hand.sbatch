#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:30:00

# The same job without distcore's launcher: srun starts every rank. From the repository's root:
#   sbatch examples/slurm/by_hand.sbatch runs/by-hand
export DISTCORE_CONFIG=examples/slurm/job.yaml
srun --kill-on-bad-exit=1 python examples/slurm/resumable.py "$@"
