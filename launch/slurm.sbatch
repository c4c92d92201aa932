#!/usr/bin/env bash
# Runs an ep-comm command as a Slurm job, by default `verify`. Options to sbatch override the ones below.
#
#   sbatch launch/slurm.sbatch
#   sbatch --nodes 2 launch/slurm.sbatch verify --transport all_to_all
#
# PYTHON  the interpreter that has ep-comm installed (python3)
#
# GPUs are requested per node, not per task: a task that sees only its own GPU may be unable to map its peers' memory.
#
#SBATCH --job-name=ep-comm
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=00:20:00
set -euo pipefail

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}

exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    "${PYTHON:-python3}" -m ep_comm "${@:-verify}"
