"""One communicator, used or closed from several threads, and interrupted by Ctrl-C."""

import concurrent.futures
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.comm.planning import Planner
from ep_comm.testing import run_ranks
from tests.transports.common import (
    SMALL,
    assert_output,
    checked_round_trip,
    every_transport,
    inputs,
    meet,
    small,
    toy_experts,
)


@pytest.mark.parametrize(("transport", "steps"), [("naive", 30), ("one_sided", 4)])
@pytest.mark.parametrize("max_in_flight", [1, 2])
def test_a_thread_gets_its_own_tokens_or_an_error(device, transport, steps, max_in_flight, monkeypatch):
    plan_step = Planner.step
    # Lets the other thread in between the look for a free lane and its claim.
    monkeypatch.setattr(Planner, "step", lambda *a: (time.sleep(1e-3), plan_step(*a))[1])

    def work(thread):
        done = 0
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            while done < steps:
                arguments = inputs(comm, 3, seed=100 * thread + done)
                try:
                    batch = comm.prepare(*arguments)
                except ep_comm.ArgumentError as error:
                    assert "before finalize" in str(error) and max_in_flight == 1
                    time.sleep(1e-3)
                    continue
                assert_output(comm, comm.finalize(toy_experts(batch), batch), *arguments)
                done += 1

    with ep_comm.connect(small(max_in_flight=max_in_flight), transport=transport, device=device) as comm:
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(work, range(2)))
        assert comm.stats().steps == 2 * steps


def once_waiting(comm, action):
    """Do `action` in another thread when this one is inside a wait."""
    waiter = threading.get_ident()

    def watch():
        while sys._current_frames()[waiter].f_code.co_name not in ("wait", "poll"):
            time.sleep(0.01)
        time.sleep(0.1)
        action()

    threading.Thread(target=watch, daemon=True).start()


def break_off_a_wait(transport):
    """Rank 1 never comes, and the timeout is far longer than the test's."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for how in ("close", "close in a handler", "Ctrl-C"):
        comm = ep_comm.connect(small(timeout_s=3000), transport=transport)
        checked_round_trip(comm, [3, 2])
        meet(comm)
        if dist.get_rank() == 0:
            signal.signal(signal.SIGUSR1, lambda *_, comm=comm: comm.close())
            number = signal.SIGINT if how == "Ctrl-C" else signal.SIGUSR1
            once_waiting(comm, comm.close if how == "close" else lambda number=number: os.kill(os.getpid(), number))
            with pytest.raises(KeyboardInterrupt if how == "Ctrl-C" else ep_comm.ArgumentError):
                comm.prepare(*inputs(comm, 3))
                comm.check()
            comm.close()
        dist.all_reduce(torch.zeros(1))
        comm.close()

    # In another thread, which a lock that was left held would stop.
    with ep_comm.connect(SMALL, transport=transport) as comm, concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(checked_round_trip, comm, [3, 2]).result()


@every_transport
def test_close_and_ctrl_c_end_a_wait(device, transport):
    run_ranks(break_off_a_wait, 2, transport, device=device, timeout_s=100)
