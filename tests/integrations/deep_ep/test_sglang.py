"""The guard, on a stand-in for SGLang's scheduler. `tests.integrations.sglang_server` runs the real one."""

import logging
import os
import signal
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.integrations.deep_ep import _sglang, _sglang_guard
from ep_comm.integrations.deep_ep._sglang_guard import HOOKS, SCHEDULER
from ep_comm.testing import run_ranks
from tests.integrations.deep_ep.common import CAPACITY, EXPERTS, new_buffer, tokens_of


class Step:
    """A step in flight, and its event. Its fault is recorded only once it has been waited for."""

    is_done = False

    def synchronize(self):
        self.is_done = True

    def check(self):
        if self.is_done:
            raise ep_comm.FaultError("timed out: rank 1", 1)


@pytest.fixture
def step(monkeypatch):
    step = Step()
    monkeypatch.setattr(_sglang_guard, "check_buffers", step.check)
    monkeypatch.setattr(_sglang_guard, "_PATROL_S", 0.001)
    yield step
    _sglang_guard._scheduler_has_raised.clear()


@pytest.fixture
def sglang(monkeypatch):
    sglang = mock.Mock(Scheduler=types.SimpleNamespace(**dict.fromkeys(HOOKS)))
    monkeypatch.setenv("EP_COMM_DEEP_EP", "1")
    monkeypatch.setattr(_sglang_guard, "pkgutil", mock.Mock(resolve_name={SCHEDULER: sglang.Scheduler}.get))
    with mock.patch.dict(sys.modules, {"sglang.srt.plugins.hook_registry": sglang}):
        yield sglang


@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_hooks_are_registered_only_if_asked(sglang, monkeypatch, setting):
    monkeypatch.setenv("EP_COMM_DEEP_EP", setting)
    _sglang.register()
    wanted = [mock.call(f"{SCHEDULER}.{name}", hook, sglang.HookType.BEFORE) for name, hook in HOOKS.items()]
    assert sglang.HookRegistry.register.mock_calls == (wanted if setting == "1" else [])


def test_a_scheduler_that_cannot_be_guarded_does_not_start(sglang):
    del sglang.Scheduler._pp_send_dict_to_next_stage
    with pytest.raises(SystemExit, match="no _pp_send_dict_to_next_stage"):
        _sglang.register()


@pytest.mark.parametrize(("chosen", "settled"), [("", "240"), ("7", "7")])
def test_by_default_a_wait_ends_before_the_watchdog(monkeypatch, chosen, settled):
    monkeypatch.setenv("EP_COMM_TIMEOUT_S", chosen)
    HOOKS["__init__"](None, types.SimpleNamespace(watchdog_timeout=300), None)
    assert os.environ["EP_COMM_TIMEOUT_S"] == settled


def test_a_later_pipeline_stage_sends_nothing_of_a_faulted_step(step):
    # A hook's result would replace the method's arguments.
    assert HOOKS["_pp_send_dict_to_next_stage"](None, {}, msg_type="output") is None
    with pytest.raises(ep_comm.FaultError, match="rank 1"):
        HOOKS["_pp_send_dict_to_next_stage"](None, {}, msg_type="output", ready_event=step)
    with pytest.raises(ep_comm.FaultError, match="rank 1"):
        HOOKS["_pp_pd_send_last_chunk_early"](None, None, None, 5)


def first_batches():
    def process(is_last_rank=True, is_prebuilt=False):
        scheduler, batch = mock.Mock(), mock.Mock()
        scheduler.pp_group.is_last_rank, batch.forward_mode.is_prebuilt.return_value = is_last_rank, is_prebuilt
        return HOOKS["process_batch_result"](scheduler, batch, None)

    buffer = new_buffer()
    assert process(is_last_rank=False) is process(is_prebuilt=True) is None
    with pytest.raises(ep_comm.ArgumentError, match="none of its tokens went through ep_comm"):
        process()
    buffer.low_latency_dispatch(*tokens_of(0, 1)[:2], CAPACITY, EXPERTS, use_fp8=False)
    assert process() is None


def test_a_server_whose_tokens_go_another_way_stops_at_its_first_batch():
    run_ranks(first_batches, 1, device="cpu")


@pytest.mark.parametrize("scheduler_is_stuck", [True, False])
def test_the_patrol_ends_a_server_whose_scheduler_cannot(step, caplog, scheduler_is_stuck):
    if scheduler_is_stuck:
        step.synchronize()
    else:
        with pytest.raises(ep_comm.FaultError):
            HOOKS["process_batch_result"](None, None, types.SimpleNamespace(copy_done=step))
    with mock.patch("os.kill") as kill, caplog.at_level(logging.ERROR):
        _sglang_guard._patrol(launcher=123)
    assert caplog.messages == ["ep_comm stops the server: timed out: rank 1"]
    assert kill.mock_calls == [mock.call(123, signal.SIGQUIT)] * scheduler_is_stuck


def fault_before_sglang_answers():
    buffer, rank, check = new_buffer(), dist.get_rank(), HOOKS["process_batch_result"]
    x, ids, weights = tokens_of(rank, 4)

    def step():
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAPACITY, EXPERTS, use_fp8=False)
        buffer.low_latency_combine(rows, ids, weights, handle)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    graph.replay()
    check(None, None, types.SimpleNamespace(copy_done=None))
    dist.barrier(dist.new_group(backend="gloo"))
    ids[0, 0] += 50 * rank
    graph.replay()
    with pytest.raises(ep_comm.FaultError, match="expert id"):
        check(None, None, types.SimpleNamespace(copy_done=torch.cuda.current_stream().record_event()))


@pytest.mark.gpu
def test_a_fault_in_a_replay_reaches_the_sglang_hook():
    run_ranks(fault_before_sglang_answers, 2)
