"""A fault that no call of ours raises, as after a graph replay, still stops vLLM before a token gets out."""

import collections
import contextlib
import logging
import os
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import ep_comm
from ep_comm.integrations.vllm import register
from tests.integrations.vllm_ranks import on_ranks

pytestmark = pytest.mark.vllm
CAUSE = "rank 0.*expert id 7"


def start_worker(h, output=None, rank=0, device="cpu", furnish=lambda worker: None, **parallel):
    """vLLM's wrapper around a worker whose steps return `output`. `furnish` may give it more."""
    names = "execute_model", "sample_tokens", "execute_dummy_batch", "compile_or_warm_up_model"
    steps = {name: lambda *_: output for name in names}
    wrapper = h.WorkerWrapperBase()
    wrapper.worker = SimpleNamespace(rank=rank, device=torch.device(device), **steps)
    wrapper.worker.init_device = lambda: None
    furnish(wrapper.worker)
    wrapper.vllm_config = h.settings(**parallel)
    wrapper.vllm_config.model_config = SimpleNamespace(runner_type="generate", is_moe=True, multimodal_config=None)
    wrapper.mm_receiver_cache = None
    with mock.patch("threading.Thread") as thread, mock.patch("vllm.v1.worker.worker_base.set_current_vllm_config"):
        wrapper.init_device()
    wrapper.patrol = lambda: thread.call_args.kwargs["target"](*thread.call_args.kwargs["args"])
    return wrapper


def start_executor(h, *replies):
    """vLLM's executor and its workers' loops in one thread. Each worker has its `replies`, and the last the tokens."""
    workers = [object.__new__(h.multiproc_executor.WorkerProc) for _ in replies]
    for rank, (process, own) in enumerate(zip(workers, replies, strict=True)):
        sent = collections.deque()
        queue = SimpleNamespace(enqueue=sent.append, dequeue=lambda timeout, sent=sent: sent.popleft())
        worker = SimpleNamespace(sample_tokens=mock.Mock(side_effect=own))
        vars(process).update(rank=rank, worker=worker, worker_response_mq=queue, use_async_scheduling=False)
    everyone = SimpleNamespace(enqueue=lambda call: [process._execute_worker_rpc(call) for process in workers])
    executor = object.__new__(h.multiproc_executor.MultiprocExecutor)
    vars(executor).update(rpc_broadcast_mq=everyone, response_mqs=[process.worker_response_mq for process in workers])
    vars(executor).update(output_rank=len(workers) - 1, is_failed=False, futures_queue=collections.deque())
    vars(executor).update(kv_output_aggregator=None, ec_output_aggregator=None, vllm_config=h.settings())
    return executor


def replay(comm, expert=0):
    """A step that raises nothing. Only the device can tell that an id is bad."""
    with contextlib.suppress(ep_comm.FaultError):
        batch = comm.prepare(torch.ones(1, 16), torch.tensor([[expert]]), torch.ones(1, 1))
        comm.finalize(batch.activations.values, batch)


def connected():
    comm = ep_comm.connect(ep_comm.Config(16, 2, 1, dtype=torch.float32), transport="naive")
    replay(comm)
    return comm


@on_ranks(1)
def test_every_reply_of_a_worker_is_checked(h):
    os.environ["EP_COMM_TRANSPORT"] = "naive"
    register()
    lines, wrapper = h.log_lines(), start_worker(h, "tokens")
    calls = [lambda: wrapper.execute_model(None), lambda: wrapper.sample_tokens(None), wrapper.execute_dummy_batch]
    comm = connected()
    connected().close()
    with mock.patch.object(comm.link, "check", wraps=comm.link.check) as check:
        assert [call() for call in calls] == ["tokens"] * 3
    assert check.call_args_list == [mock.call(wait=False)] * 3
    replay(comm, expert=7)
    for call in calls:
        with pytest.raises(ep_comm.FaultError, match=CAUSE):
            call()
    (line,) = lines()
    assert line.startswith("ep_comm stops the engine: ") and "expert id 7" in line


@on_ranks(1)
def test_the_log_names_the_rank_once_it_is_known(h):
    os.environ["EP_COMM_TRANSPORT"] = "naive"
    register()
    lines, wrapper, comm = h.log_lines(), start_worker(h), connected()
    faults = [ep_comm.FaultError("dead")] * 2 + [ep_comm.FaultError("rank 1 is late", 1)] * 2
    with mock.patch.object(comm.link, "check", side_effect=faults):
        for _ in faults:
            with pytest.raises(ep_comm.FaultError):
                wrapper.sample_tokens(None)
    assert lines() == [f"ep_comm stops the engine: {cause}" for cause in ("dead", "rank 1 is late")]


@on_ranks(1)
def test_async_tokens_are_checked_after_vllms_wait_and_for_deep_ep_too(h):
    os.environ["EP_COMM_DEEP_EP"] = "1"
    register()
    comm, later = connected(), mock.Mock(h.AsyncModelRunnerOutput)
    wrapper = start_worker(h, later)
    first, second = wrapper.sample_tokens(None), wrapper.sample_tokens(None)
    assert isinstance(first, h.AsyncModelRunnerOutput) and not later.get_output.called
    assert first.get_output() is later.get_output.return_value
    later.get_output.side_effect = lambda: replay(comm, expert=7)
    with pytest.raises(ep_comm.FaultError, match=CAUSE):
        second.get_output()


@on_ranks(1)
def test_a_fault_on_a_worker_that_returns_no_tokens_fails_the_step(h):
    os.environ["EP_COMM_TRANSPORT"] = "naive"
    register()
    executor = start_executor(h, [None, RuntimeError("rank 3 is late")], ["tokens", "spoilt tokens"])
    assert executor.sample_tokens(None) == "tokens"
    with pytest.raises(RuntimeError, match="rank 3 is late"):
        executor.sample_tokens(None)

    # The first of two pipeline stages has nothing of its own to wait for.
    comm, stage = connected(), start_worker(h, device="cuda", pipeline_parallel_size=2)
    with mock.patch("torch.cuda.current_stream") as stream:
        stream().record_event().synchronize.side_effect = lambda: replay(comm, expert=7)
        assert stage.execute_model(None) is None
        reply = stage.sample_tokens(None)
    with pytest.raises(ep_comm.FaultError, match=CAUSE):
        reply.get_output()


@on_ranks(1)
def test_an_executor_that_hears_only_one_of_several_workers_is_refused(h):
    os.environ.update(EP_COMM_DEEP_EP="1", RANK="0")
    register()
    for backend in ("external_launcher", "vllm.v1.executor.uniproc_executor.UniProcExecutor"):
        assert start_worker(h, "tokens", distributed_executor_backend=backend).sample_tokens(None) == "tokens"
        for several in ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size"):
            with pytest.raises(ep_comm.ArgumentError, match=f"several workers a replica under {backend}"):
                start_worker(h, distributed_executor_backend=backend, **{several: 2})


@on_ranks(1)
def test_a_fault_ends_an_offline_replicas_wait_for_the_others(h):
    os.environ.update(EP_COMM_TRANSPORT="naive", RANK="0")
    register()
    comm, wrapper = connected(), start_worker(h, distributed_executor_backend="external_launcher")
    meet, over = wrapper.vllm_config.parallel_config.has_unfinished_dp, threading.Event()
    assert [meet(None, unfinished) for unfinished in (True, False)] == [True, False]
    broken = mock.patch("torch.distributed.all_reduce", side_effect=ConnectionError)
    with broken, pytest.raises(ConnectionError):
        meet(None, True)

    def stalled(*_, **__):
        replay(comm, expert=7)
        over.wait(60)
        over.set()

    with mock.patch("torch.distributed.all_reduce", stalled), pytest.raises(ep_comm.FaultError, match=CAUSE):
        meet(None, True)
    assert not over.is_set()
    over.set()
    with broken, pytest.raises(ep_comm.FaultError, match=CAUSE):
        meet(None, True)


def warm_up(h, layers, *, is_moe=True, draft=None, **parallel):
    """For each of vLLM's own MoE layers in the model, `layers` says how many replicas it spans."""
    wrapper = start_worker(h, "times", **{"enable_expert_parallel": True} | parallel)
    model = torch.nn.Sequential(*(torch.nn.Identity() for _ in layers))
    for module, replicas in zip(model, layers, strict=True):
        module.moe_config = h.Shape().layer_config()
        module.moe_config.moe_parallel_config.dp_size = replicas
    wrapper.worker.get_model = lambda: model
    wrapper.vllm_config.model_config.is_moe, wrapper.vllm_config.speculative_config = is_moe, draft
    return wrapper.compile_or_warm_up_model()


@pytest.mark.parametrize("variable, value", [("EP_COMM_TRANSPORT", "naive"), ("EP_COMM_DEEP_EP", "1")])
@on_ranks(1)
def test_a_server_whose_tokens_go_another_way_does_not_start(h, variable, value):
    os.environ[variable] = value
    register()
    replicas, shards = {"data_parallel_size": 2}, {"tensor_parallel_size": 2}

    def assert_refused(*args, **options):
        with pytest.raises(ep_comm.ArgumentError, match=f"{variable} is set.*none of its tokens went through ep_comm"):
            warm_up(h, *args, **options)

    assert_refused([], **replicas)
    assert_refused([], **shards)
    assert_refused([2], **replicas)
    assert_refused([2], **replicas, enable_expert_parallel=False)
    # No tokens move in these.
    assert warm_up(h, [1], **shards) == warm_up(h, []) == warm_up(h, [], is_moe=False, **replicas) == "times"

    def another_stage_made_a_step(stages, own, group):
        stages[1] = own._replace(made_a_step=True)

    with mock.patch("vllm.distributed.get_pp_group"), mock.patch("torch.distributed.all_gather_object") as gather:
        assert_refused([], **replicas, pipeline_parallel_size=2)
        gather.side_effect = another_stage_made_a_step
        assert warm_up(h, [], **replicas, pipeline_parallel_size=2) == "times"

    connected()
    assert warm_up(h, [2], **replicas, draft=object()) == warm_up(h, [], **replicas) == "times"
    assert_refused([], **replicas, draft=object())


@on_ranks(1)
def test_a_worker_that_never_returns_is_ended_unless_the_process_is_the_callers(h):
    os.environ["EP_COMM_TRANSPORT"] = "naive"
    register()
    lines, ours = h.log_lines(), start_worker(h)
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
        callers = start_worker(h)
    replay(connected(), expert=7)
    with mock.patch("time.sleep"), mock.patch("os._exit") as leave:
        callers.patrol()
        assert not leave.called and "expert id 7" in lines()[0]
        ours.patrol()
    leave.assert_called_once_with(1)


@on_ranks(1)
def test_the_timeout_ends_before_vllms_patience_and_connect_shows_in_its_log(h):
    os.environ["EP_COMM_TRANSPORT"], lines = "naive", h.log_lines()
    register()
    assert float(os.environ["EP_COMM_TIMEOUT_S"]) == 240 and not lines()
    os.environ["EP_COMM_TIMEOUT_S"] = "600"
    register()
    assert "raise VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS" in lines()[0]
    library = h.log_lines("ep_comm.comm")
    logging.getLogger("ep_comm.comm").info("connected")
    assert library() == ["connected"]
