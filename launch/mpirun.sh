#!/usr/bin/env bash
# Runs an ep-comm command under Open MPI's mpirun, by default `verify`. Needs the `mpi` extra (mpi4py).
#
#   RANKS=8 launch/mpirun.sh
#   RANKS=16 HOSTS=node0:8,node1:8 launch/mpirun.sh verify --transport all_to_all
#
# RANKS   how many ranks, over all machines (by default one for each GPU here, or 2 with no GPU)
# HOSTS   mpirun's --host list (this machine)
# PYTHON  the interpreter that has ep-comm installed, at the same path on every machine (python3)
set -euo pipefail

python=$(command -v "${PYTHON:-python3}") || { echo "no such interpreter: ${PYTHON:-python3}" >&2; exit 2; }
ranks=${RANKS:-$("$python" -c 'import torch; print(torch.cuda.device_count() or 2)')}

# A rank runs threads for gloo, NCCL and the compiler, so it must not be pinned to one core.
options=(-np "$ranks" --oversubscribe --bind-to none)
if [[ -n ${HOSTS:-} ]]; then options+=(--host "$HOSTS"); fi
# Unlike torchrun, mpirun leaves each rank a thread for every core.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
for name in $(compgen -e | grep -E '^(OMP_NUM_THREADS|MASTER_ADDR|(NCCL|GLOO|TRITON|EP_COMM)_.*)$'); do
    options+=(-x "$name")
done

exec mpirun "${options[@]}" "$python" -m ep_comm "${@:-verify}"
