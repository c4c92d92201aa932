"""The transport kernels as GPUs get them, checked without one."""

import collections
import json
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ep_comm
import ep_kernels
from ep_comm.comm.arranging import Arranger
from ep_comm.comm.connecting import connect_group
from ep_comm.data.formats import encoding_of
from ep_comm.ranks.group import Group
from ep_comm.transports.picks import PickEnds
from ep_kernels.numerics.scale_layout import SCALE_LAYOUTS
from ep_kernels.runtime.launch import compile_only
from tests.kernels.generations import assert_fit, every_generation
from tests.transports.common import inputs, peer_transports, scale_for


class Mirrors(Group):
    """One rank, whose peers say and hold whatever it does."""

    def exchange(self, value):
        return [value] * self.size


def connect_alone(config, ranks, transport):
    group = Mirrors(0, ranks, dist.HashStore(), 1, neighbours={})
    return connect_group(config, group, transport, torch.device("cpu"), 132)


def stores_by_file(ptx):
    """(source file, instruction) for each global store."""
    files, current = dict(re.findall(r'\.file\s+(\d+)\s+"[^"]*?([^"/]+)"', ptx)), None
    for match in re.finditer(r"\.loc\s+(\d+)|\b(st\.(?:\w+\.)*global\S*)", ptx):
        if match[1]:
            current = files[match[1]]
        else:
            yield current, match[2]


def assert_rows_are_posted_once(kernel):
    """No two threads hold the same part of a row. A tile of values is the only one that is a single row."""
    text = kernel.asm["ttgir"]
    posts = set(re.findall(r"st\.relaxed\.sys\.global\.v4.*-> tensor<1x(\d+)xi32, (.*?)> loc", text))
    assert posts
    for units, name in posts:
        kind, fields = re.search(rf"^{re.escape(name)} = #ttg\.(blocked|linear)<(.*)", text, re.M).groups()
        if kind == "linear":
            assert "[0, 0]" not in fields.partition("lane")[2], (kernel.name, fields)
        else:
            rows, columns = torch.tensor([json.loads(sizes) for sizes in re.findall(r"\[.*?\]", fields)[:3]]).prod(0)
            assert rows == 1 and columns <= int(units), (kernel.name, units, fields)


def assert_protocol_rules(kernel):
    if "small" in kernel.name:
        assert_rows_are_posted_once(kernel)
    ptx = kernel.asm["ptx"]
    stores = list(stores_by_file(ptx))
    if kernel.name in (
        "dispatch_kernel",
        "dispatch_and_arrange_kernel",
        "ring_dispatch_kernel",
        "ring_return_kernel",
        "stage_kernel",
        "pick_return_kernel",
    ):
        payload = {store for file, store in stores if file == "copy.py"}
        assert payload and payload <= {"st.global.v4.b32", "st.global.v2.b64"}, kernel.name
    flags = {store for file, store in stores if file == "signals.py"}
    flagged = {"st.relaxed.sys.global.b64", "st.relaxed.sys.global.v4.b32"} if "small" in kernel.name else set()
    assert flagged <= flags <= {"st.release.sys.global.b64", *flagged}
    if "dispatch" in kernel.name or "return" in kernel.name:
        assert flags and "ld.acquire.sys" in ptx and "%globaltimer" in ptx
    assert not re.search(r"ld\.acquire\.(gpu|cta)|ld\.global\.nc", ptx)


SCALED_FORMATS = ("fp8_token", "fp8_block_column_major", "fp8_block_ue8m0_packed", "nvfp4_swizzled")
# The generations share out the ranks and options that change a kernel.
SETUPS = {80: (2, {"combine_format": "fp8_block"}), 90: (8, {}), 100: (4, {"extra_bytes": 4})}


def assert_compiles(transport, sm, formats):
    ranks, options = SETUPS.get(sm, (2, {}))
    with compile_only(sm) as kernels:
        connect_alone(ep_comm.Config(2880, 32, 4, 4, **options), ranks, transport).warm_up(formats)
    dispatchers = collections.Counter(kernel.name for kernel in kernels if "dispatch" in kernel.name)
    assert set(dispatchers.values()) == {len({encoding_of(format) for format in formats})}
    assert_fit(kernels, sm)
    for kernel in kernels:
        assert_protocol_rules(kernel)


def test_the_formats_here_have_every_scale_layout():
    assert {encoding_of(format).scale_layout for format in SCALED_FORMATS} == set(SCALE_LAYOUTS)


@pytest.mark.diagonal
@pytest.mark.sample(3)
@peer_transports
@every_generation
@pytest.mark.parametrize("format", SCALED_FORMATS)
@pytest.mark.pairs
def test_every_scale_layout_compiles_and_keeps_the_rules(transport, sm, format):
    assert_compiles(transport, sm, [format])


@pytest.mark.slow
@peer_transports
@every_generation
def test_every_format_compiles_and_keeps_the_rules(transport, sm):
    assert_compiles(transport, sm, ep_comm.FORMATS)


@pytest.mark.long_compile
def test_the_warps_of_a_small_step_give_up_together():
    """Each reads the clock for itself, and one that left a wait alone would miss the others' barriers."""
    with compile_only(90) as kernels:
        connect_alone(ep_comm.Config(7168, 4, 2, 2), 2, "one_sided").warm_up(["fp8_token"])
    [kernel] = [kernel for kernel in kernels if kernel.name == "small_dispatch_kernel"]
    waits = re.findall(r"ld\.volatile(?:(?!ld\.volatile|\bbra\b).)*%globaltimer(.*?)\bbra\b", kernel.asm["ptx"], re.S)
    assert kernel.metadata.num_warps > 1 and waits and all("bar.sync" in wait for wait in waits)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("sm", "format", "by_pick"), [(90, "fp8_block", False), (80, "none", True)])
@pytest.mark.long_compile
def test_the_wide_programs_of_a_budget_compile(sm, format, by_pick):
    config = ep_comm.Config(2880, 32, 4, 4, batch_invariant=by_pick, exchange_multiprocessors=8)
    with compile_only(sm) as kernels:
        comm = connect_alone(config, 8, "one_sided")
        batch = comm.prepare(*inputs(comm, 1), format)
        comm.finalize(batch.expert_output, batch)
    assert_fit(kernels, sm)
    moving = [
        kernel for kernel in kernels if kernel.name in ("dispatch_kernel", "combine_kernel", "pick_return_kernel")
    ]
    assert len(moving) == 2 + by_pick and all(kernel.metadata.num_warps >= 16 for kernel in moving)
    for kernel in kernels:
        assert_protocol_rules(kernel)


@pytest.mark.sample(1)
@pytest.mark.parametrize("format", ["none", "fp8_token", "mxfp4"])
@pytest.mark.long_compile
def test_small_steps_of_short_rows_among_many_ranks_keep_the_rules(format):
    with compile_only(90) as kernels:
        comm = connect_alone(ep_comm.Config(96, 128, 8, 16), 64, "one_sided")
        for layout in ("rows", "masked"):
            batch = comm.prepare(*inputs(comm, 1), format, layout=layout, max_tokens=1)
            comm.finalize(batch.expert_output, batch)
    assert sum("small" in kernel.name for kernel in kernels) == 4
    assert_fit(kernels, 90)
    for kernel in kernels:
        assert_protocol_rules(kernel)


@pytest.mark.sample(1)
@peer_transports
@every_generation
@pytest.mark.long_compile
def test_the_other_batch_layouts_compile(transport, sm):
    with compile_only(sm) as kernels:
        comm = connect_alone(ep_comm.Config(2880, 32, 4, 4, max_in_flight=2), 2, transport)
        comm.warm_up(["fp8_block_ue8m0_packed"], layouts=["sorted", "masked"], quantized=True)
    assert "arrange_kernel" in {kernel.name for kernel in kernels}
    assert_fit(kernels, sm)
    for kernel in kernels:
        assert_protocol_rules(kernel)


@peer_transports
@every_generation
@pytest.mark.long_compile
@pytest.mark.sample(1)
def test_a_return_by_pick_compiles(transport, sm):
    config = ep_comm.Config(
        2880, 32, 6, 4, combine_format="fp8_block" if sm in (80, 100) else "none", batch_invariant=True
    )
    with compile_only(sm) as kernels:
        comm = connect_alone(config, 4, transport)
        comm.link.transport.warm_up_return(config.dtype, config.top_k)
        if sm == 90:
            comm.warm_up()
            warm, batch = len(kernels), comm.prepare(*inputs(comm, 3))
            comm.finalize(batch.expert_output, batch)
            assert len(kernels) == warm
        PickEnds(comm.link.transport.rows, comm.device).packer(config.dtype)
    assert_fit(kernels, sm)
    for kernel in kernels:
        assert_protocol_rules(kernel)


@pytest.mark.sample(1)
@every_generation
@pytest.mark.parametrize("format", SCALED_FORMATS)
def test_arranging_compiles_for_every_scale_layout(sm, format):
    """The scales of a sorted or masked batch travel row-major, so only these kernels see their layout."""
    with compile_only(sm) as kernels:
        arranger = Arranger(ep_comm.Config(2880, 32, 4, 4), 2, torch.device("cpu"), 132)
        arranger.kernels(encoding_of(format))
    assert [kernel.name for kernel in kernels] == ["arrange_kernel"]
    assert_fit(kernels, sm)


@pytest.mark.long_compile
@pytest.mark.parametrize(("sm", "format"), list(zip((80, 120, 90, 100), SCALED_FORMATS, strict=True)))
@pytest.mark.sample(1)
def test_the_same_code_compiles_for_whole_rows_and_inside_the_dispatch(sm, format):
    with compile_only(sm) as kernels:
        Arranger(ep_comm.Config(2880, 32, 4, 4), 2, torch.device("cpu"), 132).kernels(encoding_of(format), True)
        transport = connect_alone(ep_comm.Config(2880, 32, 4, 4, extra_bytes=4), 4, "one_sided").link.transport
        transport.warm_up_arranging(encoding_of(format), quantized=False)
    folded = [kernel for kernel in kernels if kernel.name.endswith("dispatch_and_arrange_kernel")]
    assert {kernel.name for kernel in folded} == {"dispatch_and_arrange_kernel", "small_dispatch_and_arrange_kernel"}
    assert_fit(kernels, sm)
    for kernel in folded:
        assert_protocol_rules(kernel)


@peer_transports
@pytest.mark.parametrize(("ranks", "top_k"), [(512, 8), (72, 32)])
@pytest.mark.long_compile
@pytest.mark.sample(1)
def test_the_largest_groups_compile(transport, ranks, top_k, monkeypatch):
    # Only one rank is real, but `connect` counts them all against this machine's memory.
    monkeypatch.setattr("ep_comm.ranks.machine.free_bytes", lambda device: 2**50)
    with compile_only(90) as kernels:
        connect_alone(ep_comm.Config(16384, 1024, top_k, 1), ranks, transport).warm_up(["none"])
    for kernel in kernels:
        assert_protocol_rules(kernel)


@pytest.mark.parametrize("format", ["none", pytest.param("nvfp4_swizzled", marks=pytest.mark.slow)])
@pytest.mark.long_compile
def test_warm_up_covers_the_kernels_of_long_batches(format):
    with compile_only(90) as kernels:
        comm = connect_alone(ep_comm.Config(2880, 32, 4, 512), 8, "one_sided")
        comm.warm_up([format])
        warm = len(kernels)
        for count in (1, 512):
            batch = comm.prepare(*inputs(comm, count), format, scale_for(format), max_tokens=count)
            comm.finalize(batch.expert_output, batch)
    assert len(kernels) == warm and sum(kernel.name == "dispatch_kernel" for kernel in kernels) == 2
    for kernel in kernels:
        assert_protocol_rules(kernel)


@pytest.mark.parametrize("format", ["none", "mxfp8_swizzled", "nvfp4_swizzled", "fp8_block"])
def test_the_launches_of_a_one_sided_round_trip(format, monkeypatch):
    from ep_kernels.runtime import interpreter

    launches, run = [], interpreter.run
    monkeypatch.setattr(
        interpreter, "run", lambda kernel, *args: (launches.append(kernel.__name__), run(kernel, *args))
    )
    with ep_comm.connect(ep_comm.Config(128, 4, 2, 17), transport="one_sided", device="cpu") as comm:
        for foreign in (False, True):
            launches.clear()
            batch = comm.prepare(*inputs(comm, 3), format, scale_for(format))
            comm.finalize(batch.expert_output.float() if foreign else batch.expert_output, batch)
            assert launches == ["dispatch_kernel", *["stage_kernel"] * foreign, "combine_kernel"]
        for layout in ("sorted", "masked"):
            launches.clear()
            batch = comm.prepare(*inputs(comm, 3), format, scale_for(format), layout=layout)
            comm.finalize(batch.expert_output.zero_(), batch, weighted=False)
            assert launches == ["dispatch_and_arrange_kernel", "stage_and_combine_kernel"]


@peer_transports
@pytest.mark.parametrize("format", ["fp8_token", pytest.param("mxfp8_swizzled", marks=pytest.mark.slow)])
@pytest.mark.long_compile
def test_nothing_compiles_after_warm_up(transport, format):
    with compile_only(90) as kernels:
        comm = connect_alone(ep_comm.Config(128, 4, 2, 32), 2, transport)
        comm.warm_up([format])
        warm = len(kernels)
        for tokens, id_type, partial_type in [(16, torch.int32, torch.bfloat16), (1, torch.int64, torch.float32)] * 2:
            for count in (tokens, 17, 0):
                x, ids, weights = inputs(comm, count)
                batch = comm.prepare_async(x, ids.to(id_type), weights, format, max_tokens=count).wait()
                comm.finalize_async(batch.expert_output.to(partial_type, copy=True), batch).wait()
    assert len(kernels) == warm > 0


def test_no_kernel_names_a_helper_that_a_host_may_replace():
    """SGLang puts plain Python in their place, and Triton refuses a kernel that so much as names such a function."""
    sources = [path.read_text() for path in Path(ep_kernels.__file__).parent.rglob("*.py")]
    assert not [name for source in sources for name in re.findall(r"\btriton\.(next_power_of_2|cdiv)\b", source)]
