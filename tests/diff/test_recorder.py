"""What is recorded, and under which step, layer and group."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.comm.observers import PROCESS_OBSERVERS
from ep_comm.diff.diagnosis import diagnose
from ep_comm.diff.recording import Recording
from ep_comm.diff.report import Remarks
from ep_comm.diff.settings import Settings
from ep_comm.testing import run_ranks, virtual_ranks
from tests.diff import runs
from tests.diff.runs import Run

CONFIG = Run().make_config()


def calls(folder):
    recording = Recording(folder)
    return [key[:2] for step in recording.steps for key in recording.calls_in(step, Remarks())]


def round_trip(comm, tag=None, seed=0):
    batch = comm.prepare(*(tensor.to(comm.device) for tensor in runs.inputs(seed, 0, comm.rank, 3)), tag=tag)
    return comm.finalize(batch.activations.values, batch)


@pytest.fixture
def comm():
    with ep_comm.connect(CONFIG, device="cpu") as comm:
        yield comm


def test_nothing_observes_a_step_outside_record(comm, tmp_path):
    with ep_comm.record(tmp_path):
        recorded = round_trip(comm)
    assert not PROCESS_OBSERVERS
    assert torch.equal(round_trip(comm), recorded) and calls(tmp_path) == [(0, 0)]


@pytest.mark.parametrize(
    ("tags", "options", "expected"),
    [
        ([None] * 3, {}, [(0, 0), (1, 0), (2, 0)]),
        ([None] * 3, {"layers_per_step": 2}, [(0, 0), (0, 1), (1, 0)]),
        ([3, 7, 3], {}, [(0, 3), (0, 7), (1, 3)]),
        (["model.layers.4.mlp", "mtp.layers.4.mlp", "head"], {}, [(0, 4), (0, 5), (0, 6)]),
        (["first", "second", "first"], {}, [(0, 0), (0, 1), (1, 0)]),
        ([0, 1, 2] * 3, {"steps": range(1, 9), "layers": [0, 2]}, [(1, 0), (1, 2), (2, 0), (2, 2)]),
    ],
)
def test_steps_and_layers(comm, tmp_path, tags, options, expected):
    with ep_comm.record(tmp_path, **options):
        for tag in tags:
            round_trip(comm, tag)
    assert calls(tmp_path) == expected


def test_untagged_moe_layers_are_numbered_in_order(comm, tmp_path):
    layers = [ep_comm.MoE(comm, ep_comm.Experts(runs.weights(layer)), "mxfp4") for layer in range(2)]
    with ep_comm.record(tmp_path):
        for layer in layers * 2:
            layer(*runs.inputs(0, 0, 0, 3))
    assert calls(tmp_path) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert diagnose(tmp_path, model=runs.model()).checked_rows["against fp32"] == 12


def test_experts_that_declare_their_rounding_are_held_to_it(tmp_path):
    run = Run("mxfp4", on_partial=lambda partial, _: partial.mul_(1.1))
    assert diagnose(run.in_threads(tmp_path / "unknown"), model=runs.model()).ok
    declared = Run("mxfp4", on_partial=run.on_partial, expects=ep_comm.Experts(runs.weights()))
    assert diagnose(declared.in_threads(tmp_path / "known"), model=runs.model()).first.stage == "experts"


def test_two_batches_in_flight(tmp_path):
    def overlap(comm):
        with ep_comm.record(tmp_path):
            for layer in range(2):
                pending = [comm.prepare_async(*runs.inputs(half, layer, comm.rank, 4), tag=layer) for half in range(2)]
                for batch in reversed([each.wait() for each in pending]):
                    comm.finalize_async(batch.activations.values, batch).wait()

    with virtual_ranks(Run(config={"max_in_flight": 2}).make_config(), 2, "naive", device="cpu") as ranks:
        ranks.run(overlap)
    assert calls(tmp_path) == [(0, 0), (0, 1), (1, 0), (1, 1)] and diagnose(tmp_path).ok


def test_ranks_agree_on_the_start_though_they_see_the_file_at_different_steps(tmp_path):
    folder, start = tmp_path / "run", tmp_path / "start"

    def serve(comm):
        for step in range(5):
            for layer in range(2):
                if (step, layer, comm.rank) == (2, 1, 1):
                    start.touch()
                round_trip(comm, layer, seed=step)

    with virtual_ranks(CONFIG, 2, "all_to_all", device="cpu") as ranks, ep_comm.record(folder, start_file=start):
        ranks.run(serve)
    assert calls(folder) == [(0, 0), (0, 1), (1, 0), (1, 1)] and diagnose(folder).ok
    first = Recording(folder).load(0, 0, "local0", Remarks()).ranks[0]
    assert torch.equal(first.input["x"], runs.inputs(3, 0, 0, 3)[0])


def test_the_size_cap_stops_recording_but_not_the_run(tmp_path):
    with pytest.warns(RuntimeWarning, match="size cap"):
        Run(counts=(16, 2), steps=6).in_threads(tmp_path, max_bytes=150_000)
    for rank in range(2):
        assert 100_000 < sum(path.stat().st_size for path in tmp_path.glob(f"step*/*rank{rank}*")) <= 150_000
    diagnosis = diagnose(tmp_path)
    assert diagnosis.ok and "size cap of 150,000 bytes" in diagnosis.text


def test_a_full_disk_stops_recording_but_not_the_run(comm, tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(28, "No space left on device")

    with ep_comm.record(tmp_path):
        expected = round_trip(comm)
        monkeypatch.setattr(os, "replace", refuse)
        with pytest.warns(RuntimeWarning, match="No space left"):
            assert torch.equal(round_trip(comm), expected)
    assert calls(tmp_path) == [(0, 0)] and diagnose(tmp_path).ok


def test_a_used_folder_is_refused(tmp_path):
    Run(steps=1).in_threads(tmp_path)
    with pytest.raises(ep_comm.ArgumentError, match="already holds a recording"):
        Run(steps=1).in_threads(tmp_path)
    assert diagnose(tmp_path).ok


@pytest.mark.parametrize("obstacle", ["a recording", "a file", "a recording that begins later"])
def test_the_communicator_works_after_its_folder_was_refused(comm, tmp_path, obstacle):
    folder, expected = tmp_path / "run", round_trip(comm)
    with ep_comm.record(tmp_path / "used"):
        round_trip(comm)
    if obstacle == "a file":
        folder.touch()
    elif obstacle == "a recording":
        shutil.copytree(tmp_path / "used", folder)
    with pytest.raises(ep_comm.ArgumentError, match="can't record into"), ep_comm.record(folder):
        shutil.copytree(tmp_path / "used", folder, dirs_exist_ok=True)
        assert obstacle.endswith("later") and torch.equal(round_trip(comm, tag=5), expected)
    assert torch.equal(round_trip(comm), expected)
    assert obstacle == "a file" or calls(folder) == [(0, 0)]


def record_and_fork(folder):
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
    dist.destroy_process_group()
    with ep_comm.connect(CONFIG) as comm, ep_comm.record(folder):
        round_trip(comm)
        if not (child := os.fork()):
            round_trip(ep_comm.connect(CONFIG), tag=1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        round_trip(comm)


def test_a_forked_child_adds_nothing_to_the_files_of_its_parent(tmp_path):
    run_ranks(record_and_fork, 1, tmp_path, device="cpu", timeout_s=120)
    assert calls(tmp_path) == [(0, 0), (1, 0)]


@pytest.mark.parametrize(
    "options",
    [{"steps": 3}, {"layers": ["a"]}, {"max_bytes": 0}, {"expects": "fp7"}, {"start_file": 1}, {"folder": ""}],
)
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(ep_comm.ArgumentError), ep_comm.record(**({"folder": tmp_path} | options)):
        pass


def test_options_from_the_environment(tmp_path, monkeypatch):
    for name, value in {"": str(tmp_path), "_STEPS": "2-", "_LAYERS": "0,5", "_MAX_BYTES": "3M"}.items():
        monkeypatch.setenv(f"EP_COMM_RECORD{name}", value)
    settings = Settings.from_environment()
    assert settings.wants(900, 5) and not settings.wants(1, 5) and not settings.wants(2, 4)
    assert settings.max_bytes == 3 * 2**20
    monkeypatch.setenv("EP_COMM_RECORD_EXPECTS", "fp7")
    with pytest.raises(ep_comm.ArgumentError, match="EP_COMM_RECORD_EXPECTS is 'fp7'"):
        Settings.from_environment()


def ep2_tp2(folder, checkpoint):
    rank = dist.get_rank()
    ep_group = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
    tp_group = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
    with ep_comm.record(folder):
        for step in range(2):
            with ep_comm.connect(CONFIG, ep_group) as comm:
                weights = ep_comm.load_experts(checkpoint, 0, comm.local_experts, rank % 2, 2, dtype=torch.bfloat16)
                layer = ep_comm.MoE(comm, ep_comm.Experts(weights), "fp8_block", tp_group=tp_group, tag=0)
                layer(*runs.own(runs.inputs(0, step, 0, 10), (6, 4), rank // 2))


def test_groups_under_tensor_parallelism_and_reconnects_share_a_folder(comm, tmp_path):
    checkpoint = runs.write_checkpoint(tmp_path / "model", layers=[0])
    run_ranks(ep2_tp2, 4, tmp_path / "sharded", checkpoint, device="cpu")
    layer = ep_comm.MoE(comm, ep_comm.Experts(runs.weights()))
    with ep_comm.record(tmp_path / "whole"):
        for step in range(2):
            layer(*runs.inputs(0, step, 0, 10))
    diagnosis = diagnose(tmp_path / "whole", tmp_path / "sharded", model=checkpoint)
    assert diagnosis.ok and not diagnosis.notes, diagnosis.text
    assert calls(tmp_path / "sharded") == [(0, 0), (0, 0), (1, 0), (1, 0)] and diagnosis.checked_rows["compared"] == 20


def test_untagged_calls_are_not_checked_against_a_guessed_layer(comm, tmp_path):
    with ep_comm.record(tmp_path / "run"):
        round_trip(comm)
    diagnosis = diagnose(tmp_path / "run", model=runs.write_checkpoint(tmp_path / "model"))
    assert diagnosis.ok and "not checked against the model" in diagnosis.text
