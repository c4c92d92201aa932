"""A rank that gives up on a slow peer goes on to overwrite the outbox that the peer has yet to read."""

import threading

import pytest
import torch

import ep_comm
from ep_comm.protocol.faults import Fault, Kind
from ep_comm.testing import virtual_ranks
from ep_kernels.runtime import interpreter, signals
from tests.transports.common import inputs, small, toy_experts


def test_a_reader_that_had_passed_its_wait_gets_nan_and_a_fault(monkeypatch):
    with virtual_ranks(small(timeout_s=0.05), 2, "one_sided", device="cpu") as (fast, slow):
        arguments = [inputs(comm, 3) for comm in (fast, slow)]
        arguments[1][1][:] = torch.tensor([0, -1])
        sent = [comm.prepare_async(*given) for comm, given in zip((fast, slow), arguments, strict=True)]
        batches = [pending.wait() for pending in sent]
        out = torch.zeros(3, 128, dtype=torch.bfloat16)
        returning = [
            comm.finalize_async(toy_experts(batch), batch, out if comm is slow else None)
            for comm, batch in zip((fast, slow), batches, strict=True)
        ]
        returning[0].wait()

        def time_out_and_overwrite():
            with pytest.raises(ep_comm.FaultError, match="timed out: rank 1"):
                fast.prepare(*arguments[0])
            # On a GPU the experts of that step are queued before the host hears of the fault.
            batches[0].expert_output.fill_(53.5)

        other = threading.Thread(target=time_out_and_overwrite)
        from_array = interpreter.from_array

        def stall_after_the_wait(array, dtype, shape):
            if other.ident is None and array.dtype.itemsize == 8:
                other.start()
                while other.is_alive():
                    interpreter.pause(0.01)
            return from_array(array, dtype, shape)

        monkeypatch.setattr(signals.interpreter, "from_array", stall_after_the_wait)
        with pytest.raises(ep_comm.FaultError, match="timed out: rank 1 .*so rank 0 gave up"):
            returning[1].wait()
        assert (batches[0].expert_output == 53.5).all() and out.isnan().all()


def test_a_fault_word_holds_the_largest_ranks():
    fault = Fault(Kind.BAD_ID, 511, 300, returning=True, detail=-7)
    assert Fault.decode(fault.word) == fault
