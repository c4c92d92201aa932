"""The commands on a GPU. They share one shape, so run them in order: the first fills Triton's cache for the rest."""

import itertools
import sys

import pytest
import torch

from ep_comm import FORMATS, TRANSPORTS
from tests.cli.running import finish, passed, report_of, run_script, start

pytestmark = pytest.mark.gpu
SOME_FORMATS = ("none", "nvfp4_swizzled")
some_formats_or_all = pytest.mark.parametrize(
    "formats", [SOME_FORMATS, pytest.param(FORMATS, marks=pytest.mark.slow)], ids=("some", "all")
)


def run_alone(arguments):
    return report_of(finish(start([sys.executable, "-m", "ep_comm", *arguments.split(), "--json"]))[0])


@some_formats_or_all
@pytest.mark.parametrize("launcher", ["torchrun", pytest.param("mpirun", marks=[pytest.mark.mpirun, pytest.mark.slow])])
def test_the_matrix_passes_on_four_processes(launcher, formats):
    report = report_of(run_script(f"{launcher}.sh", f"verify --format {','.join(formats)} --json", RANKS=4))
    assert (passed(report), report["not_run"]) == (list(itertools.product(TRANSPORTS, formats)), [])
    mode = "gpu_per_rank" if torch.cuda.device_count() >= 4 else "shared_gpu"
    assert (report["world"]["started_by"], report["world"]["mode"], report["backend"]) == (launcher, mode, "triton")
    assert {case["engine"] for case in report["cases"]} == {"NCCL", "compiled kernels"}


@some_formats_or_all
def test_the_matrix_passes_on_virtual_ranks(formats):
    report = run_alone(f"verify --virtual --ranks 4 --format {','.join(formats)}")
    assert passed(report) == list(itertools.product(TRANSPORTS, formats))
    assert (report["world"]["mode"], report["kernels"]) == ("virtual", "compiled")


def test_expert_and_tensor_parallelism_together():
    report = run_alone("verify --ranks 4 --tp 2 --weights int4 --transport all_to_all,one_sided --format none")
    assert passed(report) == [("all_to_all", "none"), ("one_sided", "none")]


def test_doctor_finds_the_gpu_and_every_transport():
    report = run_alone("doctor")
    gpu = report["machines"][0]["gpus"][0]
    assert gpu["name"] == torch.cuda.get_device_name(0)
    assert {"uuid", "architecture", "multiprocessors", "memory_bytes", "peers"} <= set(gpu)
    assert {verdict["status"] for verdict in report["transports"].values()} == {"available"}
    assert (report["backends"]["triton"]["status"], report["auto"]["transport"]) == ("available", "one_sided")
