"""Real processes that die or stop at random moments. Every step is right or raises, and the others go on."""

import gc
import os
import random
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.ranks import group as groups
from ep_comm.ranks.regrouping import Regrouping
from ep_comm.testing import run_ranks
from tests.recovery.common import fault_of, go_on, results, right_output, step, two_steps_in_flight, with_copies
from tests.transports.common import assert_exact, every_transport, inputs, peer_transports

TIMEOUT_S = 4


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def connect(transport, **changes):
    """On a store that rank 0 hosts, as under torchrun."""
    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ["EP_COMM_ISLAND"] = str(rank // 2 * (transport == "two_level"))
    host = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if rank == 0 else None
    port = [host and host.port]
    dist.broadcast_object_list(port)
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=host or dist.TCPStore("127.0.0.1", port[0]), rank=rank, world_size=size)
    timeout_s = TIMEOUT_S * (3 if torch.cuda.is_available() else 1)
    comm = ep_comm.connect(with_copies(size, timeout_s=timeout_s, **changes), transport=transport)
    comm.warm_up(layouts=["rows", "masked"])
    dist.barrier()
    return comm


def peer_memory_held():
    gc.collect()
    links = [os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return [line for line in (*Path("/proc/self/maps").read_text().splitlines(), *links) if "memfd:ep_comm" in line]


def serve_through_kills(transport, seed):
    dice = random.Random(seed)
    victims, by_pick = dice.sample(range(4), 2), dice.random() < 0.3
    comm = connect(transport, max_in_flight=2, batch_invariant=by_pick)
    start = time.monotonic()
    two_steps_in_flight(comm, 0)
    first, second, dies_in_recover = (dice.random() for _ in range(3))
    length_s = 2 * (time.monotonic() - start)
    if comm.rank == victims[0]:
        threading.Timer(first * length_s, die).start()
    elif comm.rank == victims[1] and dies_in_recover < 0.6:
        meet = Regrouping._meet
        Regrouping._meet = lambda self: threading.Timer(second * 0.05, die).start() or meet(self)
    elif comm.rank == victims[1]:
        threading.Timer((first + second) * length_s, die).start()

    turn, faults = 0, []
    while turn < 2 or set(victims) & set(comm.live_ranks):
        turn += 1
        try:
            two_steps_in_flight(comm, turn, **[{}, {"max_tokens": 2}, {"layout": "masked"}][turn % 3])
        except ep_comm.FaultError as fault:
            faults.append(fault.rank)
            go_on(comm, fault)
            turn = 0
    assert comm.live_ranks == sorted(set(range(4)) - set(victims)) and set(faults) <= {*victims, None}
    comm.link.group.meet("the end").exchange(None)
    time.sleep(0.2)
    comm.close()
    del comm
    assert not peer_memory_held()
    return victims


def kill_two(transport, seed, device="cpu"):
    victims = random.Random(seed).sample(range(4), 2)
    outcomes = run_ranks(serve_through_kills, 4, transport, seed, device=device, may_die=victims, timeout_s=200)
    assert outcomes == [None if rank in victims else victims for rank in range(4)]


@pytest.mark.parametrize("transport", ["all_to_all", pytest.param("two_level", marks=pytest.mark.slow)])
def test_two_ranks_die(device, transport):
    kill_two(transport, 2, device)


@pytest.mark.slow
@every_transport
@pytest.mark.parametrize("turn", range(20))
def test_200_kills(transport, turn):
    kill_two(transport, 100 * ep_comm.TRANSPORTS.index(transport) + turn)


def stop_and_wake(transport):
    comm = connect(transport, batch_invariant=True)
    groups.SHORTEST_SETUP_TIMEOUT_S = TIMEOUT_S
    processes = comm.link.group.exchange(os.getpid())
    arguments = inputs(comm, 8)
    batch = comm.prepare(*arguments)
    if comm.rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
        # Its results now go to memory that nobody reads.
        fault = fault_of(lambda: (comm.finalize(results(batch), batch), comm.check()))
        assert fault.rank == 0
        fault_of(comm.recover, without=[fault.rank])
        return os.kill(processes[1], signal.SIGUSR1)
    has_woken = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: has_woken.set())
    fault = fault_of(lambda: (comm.finalize(results(batch), batch), comm.check()))
    assert fault.rank == 0
    comm.recover(without=[fault.rank])
    step(comm)
    if comm.rank == 1:
        os.kill(processes[0], signal.SIGCONT)
    for seed in range(1000):
        step(comm, 8, seed)
        if any(comm.link.group.exchange(has_woken.is_set())):
            break
    step(comm)
    time.sleep(0.2)
    return has_woken.is_set()


@every_transport
@pytest.mark.sample(1)
def test_the_stores_host_stops_and_wakes_after_it_was_dropped(device, transport):
    assert run_ranks(stop_and_wake, 3, transport, device=device, timeout_s=200) == [None, True, False]


def replay_through_a_loss(transport, tokens):
    comm = connect(transport)
    arguments = inputs(comm, tokens)
    step(comm, tokens, max_tokens=tokens)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        batch = comm.prepare(*arguments, max_tokens=tokens)
        y = comm.finalize(results(batch), batch)

    def replay():
        y.zero_()
        graph.replay()
        comm.check()
        assert_exact(y, right_output(*arguments))

    replay()
    if comm.rank == 0:
        threading.Timer(0.1, die).start()
    fault = fault_of(lambda: [replay() for _ in range(10**6)])
    assert y.isnan().all() or torch.equal(y, right_output(*arguments))
    comm.recover(without=[fault.rank])
    replay()
    comm.sleep()
    comm.wake()
    replay()
    return comm.live_ranks


@pytest.mark.gpu
@peer_transports
@pytest.mark.parametrize("tokens", [1, 8])
def test_a_graph_outlives_a_loss_and_a_sleep(transport, tokens):
    assert run_ranks(replay_through_a_loss, 3, transport, tokens, may_die=[0]) == [None, [1, 2], [1, 2]]
