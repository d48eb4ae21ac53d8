"""Slurm detection and sbatch submission, for distcore."""
