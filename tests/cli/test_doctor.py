import torch

from ep_comm import TRANSPORTS
from ep_comm.experts import torch_backend, triton_backend
from ep_comm.transports import Naive
from ep_comm.transports.peer.memory.in_process import InProcessMemory
from tests.cli.running import invoke, invoke_json


def statuses(verdicts):
    return {name: verdict["status"] for name, verdict in verdicts.items()}


def test_every_transport_and_backend_gets_a_verdict_with_its_reason():
    report = invoke_json("doctor --device cpu")
    assert statuses(report["transports"]) == dict.fromkeys(TRANSPORTS, "available")
    assert "interpreted" in report["transports"]["one_sided"]["reason"]
    assert report["auto"]["transport"] == "all_to_all"
    expected = {"torch": "available", "triton": "available", "cutlass": "unavailable", "flashinfer": "unavailable"}
    assert statuses(report["backends"]) == expected
    assert "Hopper" in report["backends"]["flashinfer"]["reason"]
    assert report["islands"] == [[0, 1]]
    (machine,) = report["machines"]
    assert machine["ranks"] == [0, 1] and torch.__version__.startswith(machine["versions"]["torch"])


def test_islands_are_printed_and_rule_out_peer_memory_between_them():
    result = invoke("doctor --device cpu --ranks 3 --islands 2")
    lines = " ".join(result.stdout.split())
    assert result.exit_code == 0, result.output
    for expected in (
        "island 0: ranks 0-1 island 1: rank 2",
        "EP_COMM_ISLAND",
        "one_sided unavailable",
        "two_level available",
    ):
        assert expected in lines


def test_the_probes_are_real(monkeypatch):
    def no_memory(self, size):
        raise OSError("no space left")

    def no_compiler(self, batch):
        raise RuntimeError("no C compiler")

    add_sums = Naive.add_sums
    monkeypatch.setattr(InProcessMemory, "allocate", no_memory)
    monkeypatch.setattr(Naive, "add_sums", lambda self, step: add_sums(self, step) * (1 + self.rank))
    monkeypatch.setattr(torch_backend, "activate", lambda gate, up, activation: gate * up)
    monkeypatch.setattr(triton_backend.Implementation, "run", no_compiler)
    monkeypatch.setattr("triton.__version__", "4.0.0")
    result = invoke("doctor --virtual --device cpu")
    assert result.exit_code == 1
    lines = " ".join(result.stdout.split())
    for expected in (
        "naive broken on rank 1: a round trip came back wrong",
        "untested: ep_comm has run with triton up to 3.9, but this is triton 4.0.0",
        "all_to_all available",
        "one_sided unavailable rank 0 could not set up peer memory: no space left",
        "torch broken a small layer is off by",
        "triton broken RuntimeError: no C compiler",
    ):
        assert expected in lines
