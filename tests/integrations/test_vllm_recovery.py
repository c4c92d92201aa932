"""`--enable-fault-tolerance` through vLLM's own manager and sentinel, and sleep mode."""

import dataclasses
import os
import signal
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.integrations import deep_ep
from ep_comm.integrations.vllm import register
from tests.integrations.deep_ep import test_masks
from tests.integrations.test_vllm_guard import replay, start_worker
from tests.integrations.test_vllm_whole_formats import BF16, small, whole
from tests.integrations.test_vllm_whole_layer import reload, routed
from tests.integrations.vllm_ranks import on_ranks
from tests.recovery.test_kills import peer_memory_held

pytestmark = pytest.mark.vllm


def tolerant_worker(h):
    """Rank r is replica r. A step's tokens are the layer's, and only the guard can raise."""
    from tests.integrations.vllm_toy.tolerant import Layer

    config = h.config.get_current_vllm_config()
    parallel, made = config.parallel_config, []
    parallel.enable_fault_tolerance, parallel.all2all_backend = True, "deepep_low_latency"

    def furnish(worker):
        worker.vllm_config, worker.parallel_config = config, parallel
        made.append(Layer(worker))
        worker.sample_tokens = made[0]

    return start_worker(h, furnish=furnish, enable_fault_tolerance=True), made[0].manager


def command(wrapper, instruction, store, dead=()):
    from vllm.v1.fault_tolerance.utils import FaultToleranceRequest

    alive = [rank for rank in range(dist.get_world_size()) if rank not in dead]
    place = {"dp_master_ip": "127.0.0.1", "recovery_store_port": store, "recovery_round": instruction}
    ranks = {"dp_group_rank": alive.index(dist.get_rank()), "dp_group_size": len(alive), "dead_dp_ranks": list(dead)}
    return wrapper.handle_ft_command(FaultToleranceRequest(instruction=instruction, params=place | ranks))


@pytest.mark.parametrize("transport", ["one_sided", pytest.param("all_to_all", marks=pytest.mark.slow)])
@on_ranks(2, may_die=[0])
def test_retry_after_a_stall_and_scale_down_after_a_death(h, transport):
    os.environ.update(EP_COMM_DEEP_EP="1", EP_COMM_DEEP_EP_TRANSPORT=transport, EP_COMM_TIMEOUT_S="3")
    deep_ep.register()
    register()
    rank, lines = dist.get_rank(), h.log_lines()
    host = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    dist.broadcast_object_list(store := [host.port], src=1)

    def assert_fails(mask):
        with pytest.raises(ep_comm.FaultError):
            wrapper.sample_tokens([5])
        assert manager.query_fault()
        assert mask is None or command(wrapper, "query_mask", store[0]) == {"mask": mask}

    with h.server(dp=2):
        wrapper, manager = tolerant_worker(h)
        assert wrapper.sample_tokens([5, 8 + rank]) == [6, 9 + rank] and not manager.query_fault()
        if rank == 1:
            assert_fails([1, 0])
            with mock.patch("time.sleep", side_effect=[None, None, TimeoutError]), mock.patch("os._exit") as leave:
                with pytest.raises(TimeoutError):
                    wrapper.patrol()
            assert not leave.called
        dist.barrier()
        if rank == 0:
            assert_fails(None)
        command(wrapper, "retry", store[0])
        assert wrapper.sample_tokens([5, 8 + rank]) == [6, 9 + rank] and not manager.query_fault()

        dist.barrier()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        assert_fails([1, 0])
        command(wrapper, "scale_down", store[0], dead=[0])
        assert wrapper.sample_tokens([5, 9]) == [6, 10] and not manager.query_fault()
        assert manager.query_active_mask().tolist() == [1, 0]
        assert [line.startswith("ep_comm fails the step") for line in lines()] == [True, True]


@on_ranks(1)
def test_fault_tolerance_shortens_the_timeout_and_zeroes_reused_blocks(h):
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.executor.abstract import Executor

    os.environ["EP_COMM_DEEP_EP"] = "1"
    register()
    start_worker(
        h, furnish=lambda worker: vars(worker).update(worker_sentinel=mock.Mock()), enable_fault_tolerance=True
    )
    assert float(os.environ["EP_COMM_TIMEOUT_S"]) == 96
    Scheduler.__init__ = lambda self, vllm_config, kv_cache_config: None
    for is_on in (True, False):
        config = h.settings(enable_fault_tolerance=is_on)
        workers, schedulers = (SimpleNamespace(needs_kv_cache_zeroing=False) for _ in range(2))
        Executor.initialize_from_config(mock.Mock(vllm_config=config), [workers])
        Scheduler(vllm_config=config, kv_cache_config=schedulers)
        assert workers.needs_kv_cache_zeroing == schedulers.needs_kv_cache_zeroing == is_on


def sleepy_worker(h):
    theirs = mock.Mock(sleep=mock.Mock(spec=[]), wake=mock.Mock(spec=[]))
    return start_worker(h, furnish=lambda worker: vars(worker).update(sleep=theirs.sleep, wake_up=theirs.wake)), theirs


@on_ranks(2)
def test_sleep_frees_the_adapters_and_deep_eps_buffers_until_the_last_tag(h):
    os.environ["EP_COMM_TRANSPORT"] = "one_sided"
    register()
    (wrapper, theirs), buffer = sleepy_worker(h), test_masks.shrinkable("one_sided", 60)
    shape = h.Shape(capacity=4)
    layer, tokens = h.Layer(h.EpCommPrepareAndFinalize("one_sided", dist.group.WORLD), shape=shape), shape.tokens(2, 0)

    def assert_right():
        with h.step([2, 2]):
            h.assert_near(layer(*tokens), h.toy_result(*tokens))
        test_masks.assert_right(buffer, [0, 1])

    assert_right()
    wrapper.sleep(level=2)
    assert not peer_memory_held()
    wrapper.execute_model(SimpleNamespace(total_num_scheduled_tokens=0))
    # The ranks need not take the same way.
    calls = [["weights"], ["kv_cache"]] if dist.get_rank() else [None]
    for tags in calls:
        assert not peer_memory_held()
        wrapper.wake_up(tags=tags)
    assert theirs.mock_calls == [mock.call.sleep(level=2), *map(mock.call.wake, calls)]

    # The guard saw them asleep, and a replay won't show them to it again.
    (comm,) = buffer.channels.communicators()
    with mock.patch.object(comm.link, "check", side_effect=ep_comm.FaultError("in a replay")):
        with pytest.raises(ep_comm.FaultError, match="in a replay"):
            wrapper.sample_tokens(None)
    assert_right()


@on_ranks(2)
def test_a_sleep_or_a_wake_that_a_rank_misses(h):
    from ep_comm.integrations.vllm._connected import CONNECTED
    from ep_comm.ranks.opening import Opening

    os.environ["EP_COMM_TRANSPORT"] = "naive"
    register()
    (wrapper, theirs), lines, is_first = sleepy_worker(h), h.log_lines(), dist.get_rank() == 0
    comm = ep_comm.connect(ep_comm.Config(16, 2, 1, dtype=torch.float32, timeout_s=20), transport="naive")
    CONNECTED.append(comm)

    def impatient():
        join = Opening.join
        return mock.patch.object(Opening, "join", lambda self, subject, _, *rest: join(self, subject, 0.2, *rest))

    def assert_awake():
        dist.barrier()
        replay(comm)
        comm.check()

    if is_first:
        with impatient():
            wrapper.sleep(level=1)
        assert theirs.sleep.called and "keeps its memory through this sleep: rank 1 did not join" in lines()[0], lines()
        wrapper.wake_up(tags=None)
    assert_awake()

    wrapper.sleep(level=1)
    theirs.reset_mock()
    if is_first:
        with impatient(), pytest.raises(ep_comm.FaultError, match="rank 1"):
            wrapper.wake_up(tags=None)
    dist.barrier()
    wrapper.wake_up(tags=None)
    assert theirs.wake.call_count == 1
    assert_awake()

    # vLLM then takes itself for awake.
    theirs.sleep.side_effect = ValueError
    with pytest.raises(ValueError):
        wrapper.sleep(level=2)
    wrapper.execute_dummy_batch()
    assert_awake()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp8_block", "modelopt_nvfp4"])
@on_ranks(2)
def test_the_whole_layer_sleeps_at_level_2_and_takes_new_weights(h, tmp_path, kind):
    os.environ["EP_COMM_TRANSPORT"] = "one_sided"
    served = whole().Served(small(kind), tmp_path, dp=2, ep=True)
    wrapper, _ = sleepy_worker(h)
    assert served.error() < BF16 and peer_memory_held()
    wrapper.sleep(level=2)
    for parameter in routed(served).parameters():
        parameter.data.untyped_storage().fill_(0xFF)
    wrapper.wake_up(tags=["weights"])
    reload(served, dataclasses.replace(served.model, seed=1))
    assert not peer_memory_held()
    wrapper.wake_up(tags=["kv_cache"])
    assert served.error() < BF16
