"""The check's own SGLang plugin. It is copied out of the checkout, so it stands alone."""

import itertools
import os
import time

FILE_VARIABLE = "SERVER_CHECK_STALL_FILE"
REPLAYS_BEFORE_A_STALL = 10
_MULTICAST = "sglang.srt.distributed.device_communicators.triton_symm_mem_ag.MultimemAllGatherer._create_state"
_PORT_CHECK = "sglang.srt.utils.network.wait_port_available"


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # Ranks that share a GPU can't gather their logits by NVLink multicast, and no flag turns that off.
    HookRegistry.register(_MULTICAST, lambda *_, **__: None, HookType.REPLACE)
    # Each "node" wants the first one's ports to be free on its own host, and here they share one.
    HookRegistry.register(_PORT_CHECK, lambda *_, **__: True, HookType.REPLACE)
    if FILE_VARIABLE in os.environ:
        _stall_after(os.environ[FILE_VARIABLE])


def _stall_after(path):
    """Some replays after the file appears, this process sleeps for good, just before the next."""
    import torch

    replay, replays = torch.cuda.CUDAGraph.replay, itertools.count()

    def stalling_replay(graph):
        if os.path.exists(path) and next(replays) == REPLAYS_BEFORE_A_STALL:
            time.sleep(3600)
        replay(graph)

    torch.cuda.CUDAGraph.replay = stalling_replay
