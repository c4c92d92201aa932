"""`recorded` around the buffers of DeepEP and FlashInfer. DeepEP V1's is ep_comm's own; the others are stand-ins."""

import dataclasses
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open

import ep_comm
from ep_comm.diff import files
from ep_comm.diff.diagnosis import diagnose
from ep_comm.diff.reference import reference_layer
from ep_comm.integrations import deep_ep
from ep_comm.testing import recorded, run_ranks
from tests.diff import libraries, runs

HIDDEN, COUNTS, SLOTS, ALIGNMENT = 512, (9, 14), 3, 4


def real(rows):
    values, scales = rows if isinstance(rows, tuple) else (rows, None)
    if scales is None:
        return values.float()
    if scales.dtype != torch.float32:
        scales = torch.exp2(scales.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8) - 127.0)
    return values.float() * scales.reshape(*values.shape[:-1], -1).repeat_interleave(
        values.numel() // scales.numel(), dim=-1
    )


@dataclasses.dataclass(frozen=True)
class Program:
    way: str
    format: str = "none"
    fault: str | None = None
    """In step 1, layer 1, on rank 1."""
    options: tuple = ()

    def run(self, buffers):
        for step in range(2):
            for layer in range(runs.LAYERS):
                x, ids, weights = runs.inputs(0, step, layer, sum(COUNTS), HIDDEN)
                # Two tokens that are the same, and one that is a single bit away from them.
                x[1:3], ids[1:3], weights[1:3] = x[0], ids[0], weights[0]
                x[2:3, :1].view(torch.int16).bitwise_xor_(1)
                ids[5] = -1
                is_faulty = (step, layer, dist.get_rank()) == runs.FAULTY
                call = Call(layer, self.fault if is_faulty else None, dict(self.options))
                getattr(call, self.way)(buffers, self.format, *runs.own((x, ids, weights), COUNTS, dist.get_rank()))


@dataclasses.dataclass
class Call:
    layer: int
    fault: str | None
    options: dict

    def experts(self, rows, local_ids, weights):
        ids = torch.where((local_ids >= 0) & (local_ids < SLOTS), local_ids + SLOTS * dist.get_rank(), -1)
        weights = weights**2 if self.fault == "router_weights_twice" else weights
        weights = weights * torch.where(ids == 4, -1, 1) if self.fault == "one_expert_wrong" else weights
        y = reference_layer(real(rows).flatten(0, -2), ids, weights, runs.weights(self.layer, HIDDEN))
        return (y * (self.fault != "share_missing")).bfloat16()

    def quantized(self, x, format):
        sent = ep_comm.quantize(x, format)
        return x if format == "none" else (sent.values, sent.scales)

    def normal(self, buffers, format, x, ids, weights):
        buffer = buffers["v1"]
        per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, runs.EXPERTS)
        layout = per_rank, per_host, in_rank, per_expert
        rows, ids, weights, _, handle, _ = buffer.dispatch(self.quantized(x, format), None, *layout, ids, weights)
        buffer.combine(self.experts(rows, ids, weights), handle)

    def low_latency(self, buffers, format, x, ids, weights):
        buffer, hooked = buffers["v1"], {"return_recv_hook": self.options.get("hook", False)}
        packing = dict.fromkeys(("round_scale", "use_ue8m0"), format == "packed")
        sent = buffer.low_latency_dispatch(x, ids, 16, runs.EXPERTS, use_fp8=format != "none", **packing, **hooked)
        rows, _, handle, _, hook = sent
        hook and hook()
        slots = torch.arange(SLOTS).repeat_interleave(32)[:, None]
        results = self.experts(rows, slots, torch.ones(slots.shape)).view(SLOTS, 32, HIDDEN)
        if self.options.get("reorder"):
            ids, weights = ids.flip(1), weights.flip(1)
        hook = buffer.low_latency_combine(results, ids, weights, handle, **hooked)[2]
        hook and hook()

    def elastic(self, buffers, format, x, ids, weights):
        expand = self.options.get("expand", False)
        options = {"num_experts": runs.EXPERTS, "expert_alignment": ALIGNMENT, "do_expand": expand}
        rows, ids, weights, handle, _ = buffers["v2"].dispatch(self.quantized(x, format), ids, weights, **options)
        if expand:
            ends = handle.psum_num_recv_tokens_per_expert
            ids, weights = torch.searchsorted(ends, torch.arange(len(weights)), right=True)[:, None], weights[:, None]
        buffers["v2"].combine(self.experts(rows, ids, weights), handle, bias=self.options.get("bias"))

    def flashinfer(self, buffers, format, x, ids, weights):
        sent = ep_comm.quantize(x, format)
        got = buffers["flashinfer"].dispatch(sent.values, ids, weights, hidden_states_scale=sent.scales)
        rows = got.hidden_states, got.hidden_states_scale
        buffers["flashinfer"].combine(self.experts(rows, got.topk_ids - SLOTS * dist.get_rank(), got.topk_weights))


EXPAND = (("expand", True),)
CLEAN = {
    "normal": Program("normal"),
    "normal fp8": Program("normal", "fp8_block"),
    "low latency": Program("low_latency"),
    "low latency fp8 hook": Program("low_latency", "fp8_block", options=(("hook", True),)),
    "low latency packed": Program("low_latency", "packed"),
    "low latency reordered": Program("low_latency", options=(("reorder", True),)),
    "elastic": Program("elastic"),
    "elastic packed": Program("elastic", "fp8_block_ue8m0_packed"),
    "expand": Program("elastic", options=EXPAND),
    "expand ue8m0": Program("elastic", "fp8_block_ue8m0", options=EXPAND),
    "flashinfer": Program("flashinfer"),
    "flashinfer mxfp8": Program("flashinfer", "mxfp8"),
}
FAULTY = {
    f"{name} {fault}": dataclasses.replace(CLEAN[name], fault=fault)
    for name, fault in [
        ("normal fp8", "router_weights_twice"),
        ("low latency", "one_expert_wrong"),
        ("low latency packed", "share_missing"),
        ("expand", "router_weights_twice"),
        ("elastic", "one_expert_wrong"),
        ("flashinfer mxfp8", "share_missing"),
    ]
}
WITH_BIAS = Program("elastic", options=(("bias", 1.0),))


def record_all(folder):
    group = dist.group.WORLD
    buffers = {
        "v1": deep_ep.Buffer(group, 1 << 30, 0, low_latency_mode=True, explicitly_destroy=True),
        "v2": libraries.ElasticBuffer(group),
        "flashinfer": libraries.OneSidedAlltoAll(group, runs.EXPERTS),
    }
    with ep_comm.record(folder / "not wrapped", layers_per_step=runs.LAYERS):
        CLEAN["low latency reordered"].run(buffers)
    assert all(recorded(buffer) is buffer for buffer in buffers.values())
    for name, program in (CLEAN | FAULTY | {"bias": WITH_BIAS}).items():
        with ep_comm.record(folder / name, layers_per_step=runs.LAYERS), warnings.catch_warnings():
            warnings.simplefilter("ignore" if name == "bias" else "error")
            program.run(buffers)
    x, ids, weights = runs.inputs(0, 0, 0, 4, HIDDEN)
    sent = ep_comm.quantize(x, "nvfp4", 40.0)
    with ep_comm.record(folder / "nvfp4"), pytest.warns(RuntimeWarning, match="a format that ep_comm doesn't know"):
        buffers["flashinfer"].dispatch(sent.values, ids, weights, hidden_states_scale=sent.scales)
        assert buffers["flashinfer"].combine(torch.ones(8, HIDDEN)).shape == x.shape
    buffers["v1"].destroy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buffers")
    run_ranks(record_all, len(COUNTS), folder, device="cpu")
    return folder


@pytest.mark.parametrize("name", CLEAN)
def test_a_right_program_raises_no_alarm_and_equals_another(folder, name):
    diagnosis = diagnose(folder / "normal", folder / name, model=runs.model(HIDDEN))
    assert diagnosis.ok and not diagnosis.notes, diagnosis.text
    routed = 2 * runs.LAYERS * (sum(COUNTS) - 1)
    assert diagnosis.checked_rows["summed"] == 2 * routed <= diagnosis.checked_rows["against fp32"]


def test_our_own_buffer_is_recorded_without_a_wrapper(folder):
    diagnosis = diagnose(folder / "normal", folder / "not wrapped", model=runs.model(HIDDEN))
    assert diagnosis.ok and diagnosis.checked_rows["compared"] >= 2 * runs.LAYERS * (sum(COUNTS) - 1), diagnosis.text


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_located_and_named(folder, name):
    diagnosis = diagnose(folder / name, model=runs.model(HIDDEN))
    first, fault = diagnosis.first, FAULTY[name].fault
    assert first and (first.step, first.layer, first.rank, first.cause) == (*runs.FAULTY, fault), diagnosis.text
    assert fault != "one_expert_wrong" or first.expert == 4


def test_only_batches_that_name_no_tokens_need_version_3(folder):
    def versions(name):
        paths = (folder / name).glob("step*/*")
        return {safe_open(path, "pt").metadata()["ep_comm_recording"] for path in paths}

    assert [versions(name) for name in ("normal", "flashinfer", "low latency", "expand")] == [
        {"1"},
        {"1"},
        {"3"},
        {"3"},
    ]


def test_what_cannot_be_checked_is_said(folder):
    diagnosis = diagnose(folder / "bias")
    assert diagnosis.ok and "combine adds a bias" in diagnosis.text and "summed" not in diagnosis.checked_rows
    with pytest.raises(ep_comm.ArgumentError, match="could not be recorded: OneSidedAlltoAll gets its tokens in a"):
        diagnose(folder / "nvfp4")


@pytest.mark.parametrize("stage", files.STAGES)
def test_a_lost_file_of_a_batch_without_weights_blames_nobody(folder, tmp_path, stage):
    shutil.copytree(folder / "low latency", tmp_path / "run")
    next((tmp_path / "run").glob(f"step000001/layer000.*.rank1.{stage}.*")).unlink()
    diagnosis = diagnose(tmp_path / "run", model=runs.model(HIDDEN))
    assert not diagnosis.findings and f"has no {stage} file" in diagnosis.text, diagnosis.text
