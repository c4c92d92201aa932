"""Runs DeepEP's own test of its V2 API on ours, from a checkout of DeepEP 2.1, at a small size and with no timing.

    python -m tests.integrations.deep_ep.their_suite CHECKOUT [--ranks N] [--every N]

Without a GPU, its source is read with "cpu" for "cuda". Its cases with a bias are left out: they want the same bits
as a sum that is rounded once.
"""

import argparse
import itertools
import os
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist

from ep_comm.integrations import deep_ep
from ep_comm.testing import run_ranks
from tests.integrations.deep_ep.common import here


def load(name, path):
    source = path.read_text()
    if not torch.cuda.is_available():
        source = source.replace("'cuda'", "'cpu'").replace("torch.cuda.synchronize()", "pass")
    module = sys.modules[name] = types.ModuleType(name)
    module.__package__ = name.rpartition(".")[0]
    exec(compile(source, path, "exec"), vars(module))
    return module


def fp8_as_bytes(collective):
    """Gloo has no fp8."""

    def call(received, sent, *sizes):
        if sent.dtype == torch.float8_e4m3fn:
            received, sent = received.view(torch.uint8), sent.view(torch.uint8)
        return collective(received, sent, *sizes)

    return call


def run(checkout, every):
    deep_ep.install()
    utils = sys.modules["deep_ep.utils"] = deep_ep.utils
    envs = sys.modules["deep_ep.utils.envs"] = types.ModuleType("envs")
    vars(envs).update(init_dist=None, init_seed=None, get_global_seed=lambda: 0, dist_print=lambda *_, **__: None)
    for name in ("math", "gate", "refs", "testing"):
        setattr(utils, name, load(f"deep_ep.utils.{name}", checkout / "deep_ep" / "utils" / f"{name}.py"))
    utils.refs.dist = types.SimpleNamespace(**vars(dist) | {"all_to_all_single": fp8_as_bytes(dist.all_to_all_single)})
    theirs = load("their_test", checkout / "tests" / "elastic" / "test_ep.py")
    modes = [mode for mode in theirs.enumerate_ep_modes() if not mode[3]][::every]
    theirs.enumerate_ep_modes = lambda: modes
    # It only compares this field with itself.
    deep_ep.EPHandle.dst_buffer_slot_idx = torch.zeros(1)

    torch.manual_seed(dist.get_rank())
    torch.set_default_dtype(torch.bfloat16)
    torch.set_default_device(here())
    for do_cpu_sync, allow_multiple_reduction in itertools.product((1, 0), repeat=2):
        chosen = {"allow_multiple_reduction": allow_multiple_reduction, "allow_hybrid_mode": 1, "deterministic": True}
        buffer = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=24, hidden=512, **chosen)
        # Without a sync, its check of a second dispatch compares dead rows too.
        chosen |= {"do_cpu_sync": do_cpu_sync, "deterministic": do_cpu_sync}
        chosen |= {"num_tokens": 24, "hidden": 512, "num_topk": 6, "num_experts": 16, "num_sms": 0, "num_qps": 0}
        chosen |= {"unbalanced_ratio": 1.0, "precise_unbalanced_ratio": False, "masked_ratio": 0.2}
        chosen |= {"skip_check": False, "skip_perf_test": True, "dump_profile_traces": "", "test_first_only": False}
        with torch.inference_mode():
            theirs.test_dispatch_combine(buffer, argparse.Namespace(**chosen))
        buffer.check()
        buffer.destroy()
        if not dist.get_rank():
            print(f"{len(modes)} cases pass with {do_cpu_sync=}, {allow_multiple_reduction=}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--every", type=int, default=1, help="run only every N-th case")
    arguments = parser.parse_args()
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    run_ranks(run, arguments.ranks, arguments.checkout, arguments.every, timeout_s=3600)


if __name__ == "__main__":
    main()
