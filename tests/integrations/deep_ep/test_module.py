"""Installing the module, and what it refuses."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch

import ep_comm
from ep_comm.integrations import deep_ep
from ep_comm.testing import run_ranks
from tests.integrations.deep_ep.common import CAPACITY, EXPERTS, dispatch, new_buffer, tokens_of

ROOT = Path(__file__).parents[3]


@pytest.fixture
def real_deep_ep(tmp_path, monkeypatch):
    (tmp_path / "deep_ep.py").write_text("IS_REAL = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != "EP_DISABLE_GIN"})
    yield
    sys.modules.pop("deep_ep", None)


def entry_point(group):
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    return importlib.metadata.EntryPoint("", groups[group]["ep_comm_deep_ep"], group).load()


@pytest.mark.parametrize("group", ["vllm.platform_plugins", "sglang.srt.platforms"])
@pytest.mark.parametrize("setting", ["", "0", "1"])
def test_the_entry_points_shadow_deep_ep_only_if_asked(real_deep_ep, monkeypatch, group, setting):
    monkeypatch.setenv("EP_COMM_DEEP_EP", setting)
    # Anything but None would claim to be a hardware platform.
    assert entry_point(group)() is None and entry_point(group)() is None
    assert importlib.util.find_spec("deep_ep") is not None
    assert (importlib.import_module("deep_ep") is deep_ep) == (setting == "1")
    assert hasattr(sys.modules["deep_ep"], "ElasticBuffer") == ("EP_DISABLE_GIN" in os.environ) == (setting == "1")


def test_a_late_install_and_a_strange_setting_are_errors(real_deep_ep, monkeypatch):
    theirs = importlib.import_module("deep_ep")
    with pytest.raises(ep_comm.ArgumentError, match="already imported"):
        deep_ep.install()
    assert sys.modules["deep_ep"] is theirs
    monkeypatch.setenv("EP_COMM_DEEP_EP", "yes")
    with pytest.raises(ep_comm.ArgumentError, match="0 or 1, not 'yes'"):
        deep_ep.register()


def test_vllm_does_not_start_without_the_plugin_that_checks_for_faults(real_deep_ep, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setenv("EP_COMM_DEEP_EP", "1")
    monkeypatch.setenv("VLLM_PLUGINS", "other,ep_comm_deep_ep")
    with pytest.raises(SystemExit, match="must also list ep_comm"):
        deep_ep.register()
    monkeypatch.setenv("VLLM_PLUGINS", "ep_comm_deep_ep,ep_comm")
    deep_ep.register()
    assert sys.modules["deep_ep"] is deep_ep


def test_the_events_are_also_in_utils(real_deep_ep):
    ours = deep_ep.EventHandle, deep_ep.EventOverlap
    with mock.patch.dict(sys.modules):
        deep_ep.install()
        from deep_ep.utils import EventHandle, EventOverlap
        from deep_ep.utils.event import EventOverlap as AsInDeepEp2
    assert (EventHandle, EventOverlap) == ours and AsInDeepEp2 is EventOverlap
    waits, event = [], EventOverlap(EventHandle())
    event.register_hook_after_wait(lambda: waits.append(event.event))
    with event(release_handle=True):
        assert not waits
    assert len(waits) == 1 and waits[0] is not None and event.event is None


def test_probed_names_are_absent_and_hints_are_bytes():
    assert not hasattr(deep_ep.Buffer, "low_latency_dispatch_fp4")
    config = deep_ep.Buffer.get_dispatch_config(8)
    assert config == deep_ep.Config(num_sms=20) and config.get_rdma_buffer_size_hint(14336, 8) == 0
    assert config.get_nvl_buffer_size_hint(14336, 8) == 32 * 2**20
    # Each way, for two batches: the rows of 128 tokens, and the landings of 16.
    rows = 2 * 2 * 8 * (128 + 16) * 7168 * 2
    assert 1 < deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256) / rows < 1.1


def refusals():
    buffer = new_buffer()
    x, ids, weights = tokens_of(0, 4)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAPACITY, EXPERTS, use_fp8=False, use_nvfp4=False)
    route = dispatch(buffer, x, ids, weights)[4]

    def send(**options):
        return buffer.low_latency_dispatch(x, ids, CAPACITY, EXPERTS, **options)

    def send_back(**options):
        return buffer.low_latency_combine(rows, ids, weights, handle, **options)

    for message, call in {
        "needs use_fp8=False": lambda: send(use_nvfp4=True, x_global_scale=torch.ones(2)),
        "as x_global_scale, not None": lambda: send(use_fp8=False, use_nvfp4=True),
        "use_ue8m0_for_sf": lambda: send(use_ue8m0_for_sf=True),
        "topk_weights is on meta": lambda: buffer.low_latency_combine(rows, ids, weights.to("meta"), handle),
        "dispatch_wait_recv_cost_stats": lambda: send(dispatch_wait_recv_cost_stats=torch.ones(2)),
        "needs round_scale": lambda: send(use_ue8m0=True),
        "use_logfmt": lambda: send_back(use_logfmt=True),
        "overlap, block_m": lambda: send_back(overlap=True, block_m=64),
        "get_next_low_latency_combine_buffer": lambda: send_back(zero_copy=True),
        "come from low_latency_dispatch": lambda: buffer.low_latency_combine(rows, ids, weights, route),
        "come from dispatch": lambda: buffer.combine(x, handle),
        r"x must be a tensor of shape \[3, hidden\]": lambda: buffer.combine(x, route),
        "4 bytes each": lambda: dispatch(buffer, (x, x), ids, weights),
        "num_worst_tokens is 3": lambda: dispatch(buffer, x, ids, weights, num_worst_tokens=3),
        "get_dispatch_layout": lambda: buffer.dispatch(x),
        "support size": lambda: buffer.get_local_buffer_tensor(torch.int8, torch.Size([4])),
        "support comm": lambda: deep_ep.Buffer(None, comm=object()),
        "a Buffer with enable_shrink": lambda: buffer.low_latency_query_mask_buffer(torch.ones(1)),
    }.items():
        with pytest.raises(ep_comm.ArgumentError, match=message):
            call()
    assert send_back()[0].shape == x.shape

    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    with pytest.raises(ep_comm.ArgumentError, match="3 rows arrived, but num_tokens_per_rank announced 4"):
        buffer.dispatch(x, None, per_rank + 1, None, in_rank, per_expert, ids, weights)
    buffer.destroy()
    with pytest.raises(ep_comm.ArgumentError, match="destroyed"):
        send()


def test_what_we_lack_is_refused_by_name():
    run_ranks(refusals, 1, device="cpu")
