#!/usr/bin/env bash
# Runs an ep-comm command on this machine under torchrun, by default `verify` with one rank per GPU.
#
#   launch/torchrun.sh
#   RANKS=4 launch/torchrun.sh verify --format mxfp8_swizzled
#
# RANKS   how many ranks: a number, or "gpu" for one on each (the default; a machine with no GPU needs a number)
# PYTHON  the interpreter that has ep-comm installed (python3)
set -euo pipefail

exec "${PYTHON:-python3}" -m torch.distributed.run \
    --standalone --local-addr 127.0.0.1 --nproc-per-node "${RANKS:-gpu}" \
    -m ep_comm "${@:-verify}"
