#!/usr/bin/env bash
# Runs an ep-comm command on several machines under torchrun, by default `verify`. Start it once on each.
#
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/torchrun_nodes.sh    # on node0
#   NODES=2 NODE_RANK=1 MASTER_ADDR=node0 launch/torchrun_nodes.sh    # on the other
#
# RANKS_PER_NODE  a number, or "gpu" for one rank on each (the default)
# MASTER_PORT     a free port on the first machine (29500)
# PYTHON          the interpreter that has ep-comm installed (python3)
#
# On machines with several networks, also set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME.
set -euo pipefail

exec "${PYTHON:-python3}" -m torch.distributed.run \
    --nnodes "${NODES:?set it to the number of machines}" \
    --node-rank "${NODE_RANK:?set it to the index of this machine, from 0}" \
    --master-addr "${MASTER_ADDR:?set it to the address of the machine whose NODE_RANK is 0}" \
    --master-port "${MASTER_PORT:-29500}" \
    --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    -m ep_comm "${@:-verify}"
