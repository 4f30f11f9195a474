#!/bin/bash
# sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 examples/train.sbatch examples/train.py
# Submit it from a folder that all nodes share, with the environment that has gradhooks active.
#SBATCH --job-name=gradhooks
#SBATCH --output=slurm-%j.out

export GRADHOOKS_RUN_DIR="$PWD/runs/$SLURM_JOB_ID"
srun --kill-on-bad-exit python "$@"
status=$?
python -m gradhooks report "$GRADHOOKS_RUN_DIR"
exit $status
