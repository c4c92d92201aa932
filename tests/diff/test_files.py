"""Recordings that are old, damaged, unfinished or long."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import safetensors
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import ep_comm
from ep_comm.diff import files
from ep_comm.diff.diagnosis import diagnose
from ep_comm.diff.stream import name_of_members
from ep_comm.testing import run_ranks
from tests.diff.runs import Run
from tests.diff.test_faults import scramble_a_row

VERSION_1 = Path(__file__).parent / "recording_v1"


def test_a_version_1_recording_still_opens():
    """Never record this fixture again: it stands for the recordings that users keep."""
    diagnosis = diagnose(VERSION_1, VERSION_1)
    first = diagnosis.first
    assert not diagnosis.damage and diagnosis.checked_rows["compared"] == 5 * 2
    assert (first.step, first.layer, first.stage, first.rank, first.cause) == (0, 2, "received", 0, "scales_row_major")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return Run("mxfp8_swizzled", on_output=scramble_a_row).in_threads(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def rewrite(path, metadata=(), **changes):
    with safetensors.safe_open(path, "pt") as file:
        tensors, old = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()
    save_file({name: t for name, t in (tensors | changes).items() if t is not None}, path, old | dict(metadata))


def assert_still_finds_the_fault(diagnosis):
    assert [(found.step, found.layer, found.stage, found.rank) for found in diagnosis.findings] == [(1, 1, "output", 1)]


def test_a_missing_rank(folder, tmp_path):
    bad_token = diagnose(folder).first.rows
    ids = safetensors.torch.load_file(next(folder.glob("step000001/layer001.*rank1.input*")))["topk_ids"][bad_token]
    missing = next(rank for rank in (0, 2) if rank not in ids // 2)
    for path in folder.glob(f"*/*rank{missing}.*"):
        path.unlink()
    diagnosis = diagnose(Run().in_threads(tmp_path / "whole"), folder)
    assert diagnosis.damage == [
        f"{folder}: rank {missing} of local0 is missing at step 0, layer 0 (and 3 more like it)"
    ]
    assert diagnosis.checked_rows["compared"] > 30
    assert_still_finds_the_fault(diagnosis)


@pytest.mark.diagonal
@pytest.mark.parametrize("stage", ["input", "received", "experts", "output"])
@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 9), "is truncated or damaged"),
        (lambda path: os.truncate(path, 0), "is truncated or damaged"),
        (
            lambda path: rewrite(path, {"ep_comm_recording": "4"}),
            "has format version 4, but this ep_comm reads up to version 3",
        ),
        (lambda path: rewrite(path, {"info": "[]"}), "is damaged"),
        (lambda path: rewrite(path, x=None, values=None, partial=None, y=torch.ones(1)), "is damaged"),
    ],
)
def test_an_unreadable_file_is_named_and_the_rest_is_checked(folder, stage, harm, words):
    path = next(folder.glob(f"step000000/layer001.*rank2.{stage}*"))
    harm(path)
    diagnosis = diagnose(folder, folder if stage == "output" else None)
    assert f"{path} {words}" in diagnosis.damage[0]
    assert {(found.step, found.layer, found.stage, found.rank) for found in diagnosis.findings} == {(1, 1, "output", 1)}


def test_a_recording_that_is_all_newer_is_refused(folder):
    for path in folder.glob("step*/*"):
        rewrite(path, {"ep_comm_recording": "7"})
    with pytest.raises(ep_comm.ArgumentError, match="version 7.*upgrade ep_comm"):
        diagnose(folder)


def test_what_later_releases_may_add_is_ignored(folder):
    for path in folder.glob("step*/*"):
        with safetensors.safe_open(path, "pt") as file:
            info = file.metadata()["info"]
        rewrite(path, {"info": '{"new": 1, ' + info[1:]}, new=torch.ones(2))
    assert not diagnose(folder).damage
    assert_still_finds_the_fault(diagnose(folder))


def test_folders_that_hold_no_recording(tmp_path):
    with pytest.raises(ep_comm.ArgumentError, match="can't open"):
        diagnose(tmp_path / "absent")
    with pytest.raises(ep_comm.ArgumentError, match="is not a folder that ep_comm.record wrote"):
        diagnose(tmp_path)
    with pytest.raises(ep_comm.ArgumentError, match="holds no step"):
        diagnose(Run(steps=1).in_threads(tmp_path, layers=[9]))


def die_while_writing(folder):
    replace = os.replace

    def replace_or_die(source, target):
        if dist.get_rank() == 1 and str(target).endswith("step000001/layer001.ranks0_1.rank1.output.safetensors"):
            os.truncate(source, 100)
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    os.replace = replace_or_die
    Run(counts=(3, 4)).in_processes(folder)


def test_a_killed_run_opens(tmp_path):
    run_ranks(die_while_writing, 2, tmp_path, device="cpu", may_die=[1])
    diagnosis = diagnose(tmp_path)
    assert not diagnosis.findings and diagnosis.calls == 4
    assert len(diagnosis.damage) == 1 and "rank 1 of ranks0_1 has no" in diagnosis.damage[0]


def peak_growth(folder):
    """The bytes by which diagnosing `folder` raises this process's peak memory."""

    def kilobytes(name):
        return next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if name in line)

    torch.set_num_threads(1)
    diagnose(VERSION_1)
    before = kilobytes("VmRSS")
    assert diagnose(folder).ok
    return (kilobytes("VmHWM") - before) * 1024


def test_memory_is_bounded_by_one_step(tmp_path):
    short, long = (
        Run(counts=(128, 128), capacity=128, steps=1, layers=1).in_threads(tmp_path / "short"),
        tmp_path / "long",
    )
    for folder, steps in ((short, 3), (long, 30)):
        for step in range(folder == short, steps):
            shutil.copytree(short / "step000000", folder / f"step{step:06}")
    added_bytes = 27 * sum(path.stat().st_size for path in short.glob("step000000/*"))
    growth = [run_ranks(peak_growth, 1, folder, device="cpu")[0] for folder in (short, long)]
    assert growth[1] - growth[0] < added_bytes / 4, growth


@pytest.mark.parametrize("members", [(1,), (2, 3), (6, 0, 4), tuple(range(8, 16))])
def test_a_groups_name_tells_its_ranks_numbers_in_the_job(members):
    assert tuple(files.job_rank(name_of_members(members), rank) for rank in range(len(members))) == members


@pytest.mark.parametrize("group", [name_of_members((0, 2, 4, 6, 8)), "ranks0_1-replica1", "local0", "ranks1"])
def test_other_names_tell_nothing(group):
    assert files.job_rank(group, 1) is None
