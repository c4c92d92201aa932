"""Recording inside graphs. On the CPU they are `cpu_graphs`, and on a GPU the real ones."""

import contextlib
import gc
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch

import ep_comm
from ep_comm.comm.observers import PROCESS_OBSERVERS
from ep_comm.diff import files
from ep_comm.diff.diagnosis import diagnose
from ep_comm.testing import recorded
from tests.diff import cpu_graphs, runs

TOKENS, SLOT_ROWS = 6, 512


@pytest.fixture
def device(device):
    with cpu_graphs.installed() if device.type == "cpu" else contextlib.nullcontext():
        yield device


class Transport:
    """One rank's tokens stay where they are, or go to slots with far more room than they need."""

    def __init__(self, masked):
        self.masked = masked

    def prepare(self, x, weights, ids, *_):
        if not self.masked:
            return x.clone(), None, None, None, None
        hits = (ids[None] == torch.arange(runs.EXPERTS, device=x.device)[:, None, None]).any(dim=2)
        self.places = (hits.cumsum(1) - 1).masked_fill(~hits, SLOT_ROWS - 1)
        rows = x.new_full((runs.EXPERTS, SLOT_ROWS, runs.HIDDEN), torch.nan)
        rows.scatter_(1, self.places[:, :, None].expand(-1, -1, runs.HIDDEN), x.expand(runs.EXPERTS, -1, -1))
        return rows, None, SimpleNamespace(expert_num_tokens=hits.sum(dim=1).int()), None, None

    def finalize(self, output, results, weights, ids, *_):
        if self.masked:
            picked = results[ids, self.places.T.gather(1, ids)]
            results = (picked * weights[:, :, None]).sum(dim=1)
        output.copy_(results)


class Model:
    def __init__(self, device, masked=False, tokens=TOKENS):
        self.device, self.tokens = device, tokens
        self.transports = [recorded(Transport(masked), layer) for layer in range(runs.LAYERS)]
        self.inputs = [[t.to(device) for t in runs.inputs(0, 0, layer, tokens)] for layer in range(runs.LAYERS)]
        self.matrices = [[m.to(device) for m in runs.weights(layer).dequantize()] for layer in range(runs.LAYERS)]

    def feed(self, step):
        for layer, tensors in enumerate(self.inputs):
            for tensor, new in zip(tensors, runs.inputs(0, step, layer, self.tokens), strict=True):
                tensor.copy_(new)

    def __call__(self):
        outputs = []
        for transport, (x, ids, weights), (gate, up, down) in zip(
            self.transports, self.inputs, self.matrices, strict=True
        ):
            rows = transport.prepare(x, weights, ids, runs.EXPERTS, None, False, None, False)[0].float()
            results = (torch.nn.functional.silu(rows @ gate.mT) * (rows @ up.mT)) @ down.mT
            if not transport.masked:
                results = (results[ids, torch.arange(len(x), device=x.device)[:, None]] * weights[:, :, None]).sum(
                    dim=1
                )
            outputs.append(torch.empty_like(x))
            transport.finalize(outputs[-1], results.bfloat16(), weights, ids, False, None)
        return outputs

    def replays(self, steps):
        """The outputs of each. The first step is eager, as a capture needs."""
        self.feed(0)
        found = [[y.clone() for y in self()]]
        graph, outputs = cpu_graphs.capture(self, self.device)
        for step in range(1, steps):
            self.feed(step)
            graph.replay()
            found.append([y.clone() for y in outputs])
        return found


def calls(folder):
    names = (files.parse_name(int(path.parent.name[4:]), path.name) for path in folder.glob("step*/*.output.*"))
    return sorted(address[:2] for address, _ in names)


@pytest.mark.parametrize("masked", [False, True])
def test_replays_are_recorded_as_eager_steps_are_and_keep_their_bits(device, tmp_path, masked):
    unrecorded = Model(device, masked).replays(3)
    # One layer's masked batch alone has nine times as many bytes.
    with ep_comm.record(tmp_path / "graph", graph_bytes=2**18):
        torch.testing.assert_close(Model(device, masked).replays(3), unrecorded, rtol=0, atol=0)
    with ep_comm.record(tmp_path / "eager"):
        model = Model(device, masked)
        for step in range(3):
            model.feed(step)
            model()
    diagnosis = diagnose(tmp_path / "eager", tmp_path / "graph", model=runs.model(), exact=True)
    assert diagnosis.ok and not diagnosis.notes, diagnosis.text
    assert diagnosis.checked_rows["compared"] == 3 * runs.LAYERS * TOKENS
    assert diagnosis.checked_rows["against fp32"] == 2 * diagnosis.checked_rows["compared"] * (1 + masked)


def test_layers_past_the_cap_are_left_out_and_named(device, tmp_path):
    one_layer = 4 * TOKENS * runs.HIDDEN * 2 + 2 * 256
    with ep_comm.record(tmp_path / "all", graph_bytes=one_layer), pytest.warns(RuntimeWarning, match="exceed the cap"):
        Model(device).replays(2)
    assert calls(tmp_path / "all") == [(0, 0), (0, 1), (1, 0)]
    diagnosis = diagnose(tmp_path / "all", model=runs.model())
    assert diagnosis.ok and "some calls of layer 1 were not recorded in full" in diagnosis.text
    with (
        ep_comm.record(tmp_path / "chosen", graph_bytes=one_layer, layers=[1]),
        warnings.catch_warnings(action="error"),
    ):
        Model(device).replays(2)
    assert calls(tmp_path / "chosen") == [(0, 1), (1, 1)]


def test_graphs_share_one_buffer_which_goes_with_the_last_of_them(device, tmp_path):
    models = Model(device), Model(device, tokens=2)
    with ep_comm.record(tmp_path, graph_bytes=2**16, start_file=tmp_path / "now"):
        for model in models:
            model()
        captured = [cpu_graphs.capture(model, device)[0] for model in models]
        [buffer] = map(weakref.ref, cpu_graphs.graphs._buffers.values())
        captured[0].replay()
        (tmp_path / "now").touch()
        for step in range(4):
            models[step % 2].feed(step)
            captured[step % 2].replay()
    diagnosis = diagnose(tmp_path, model=runs.model())
    assert diagnosis.ok and diagnosis.checked_rows["summed"] == 2 * runs.LAYERS * (TOKENS + 2), diagnosis.text
    captured[0].replay()
    assert len(calls(tmp_path)) == 4 * runs.LAYERS and buffer().memory.numel() == 2**16
    del captured
    gc.collect()
    assert buffer() is None


@pytest.mark.parametrize("words", ["before the recording began", "during an earlier recording"])
def test_a_graph_from_before_is_not_recorded_in_silence(device, tmp_path, words):
    model = Model(device)
    model()
    with ep_comm.record(tmp_path / "earlier") if "earlier" in words else contextlib.nullcontext():
        graph, _ = cpu_graphs.capture(model, device)
    with ep_comm.record(tmp_path / "run"), pytest.warns(RuntimeWarning, match=words):
        graph.replay()
    assert calls(tmp_path / "run") == calls(tmp_path / "earlier") == []


@pytest.mark.parametrize("size", [0, -1, 1.5, None, 2**63])
def test_a_bad_cap_is_refused(tmp_path, size):
    with pytest.raises(ep_comm.ArgumentError, match="graph_bytes"), ep_comm.record(tmp_path, graph_bytes=size):
        pass


@pytest.mark.parametrize(
    ("layout", "format"), [("rows", "none"), ("sorted", "mxfp8_swizzled"), ("masked", "fp8_block_column_major")]
)
def test_a_communicator_is_recorded_in_a_graph(device, tmp_path, monkeypatch, layout, format):
    tokens = [tensor.to(device) for tensor in runs.inputs(0, 0, 0, 9)]
    config = ep_comm.Config(runs.HIDDEN, runs.EXPERTS, runs.TOP_K, 64)

    def step():
        batch = comm.prepare(*tokens, format, layout=layout, max_tokens=9)
        return comm.finalize(batch.expert_output.fill_(1), batch)

    def observed_again():
        """The CPU's transports can't be captured, but what the recorder does with their tensors can."""
        for name, arguments in told:
            getattr(recorder, name)(*arguments)

    transport = "one_sided" if device.type == "cuda" else "naive"
    with ep_comm.connect(config, transport=transport, device=device) as comm, ep_comm.record(tmp_path):
        [recorder], told = PROCESS_OBSERVERS, []
        with monkeypatch.context() as patch:
            for name in ("prepared", "finalizing", "finalized"):
                method = getattr(recorder, name)
                patch.setattr(recorder, name, lambda *a, n=name, m=method: told.append((n, a)) or m(*a))
            eager = step().clone()
        graph, y = cpu_graphs.capture(step if device.type == "cuda" else observed_again, device)
        graph.replay()
        assert y is None or torch.equal(y, eager)
    diagnosis = diagnose(tmp_path)
    assert diagnosis.ok and diagnosis.calls == 2, diagnosis.text
    assert diagnosis.checked_rows["received"] == 2 * 9 * (1 if layout == "rows" else runs.TOP_K)
