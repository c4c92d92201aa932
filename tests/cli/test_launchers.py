"""The scripts of launch/, run for real on the CPU. Only Slurm's srun is a stand-in."""

import json
import os
import subprocess

import pytest

from tests.cli.running import ROOT, finish, free_port, invoke_json, passed, report_of, run_script, start

SMALL = "verify --device cpu --format mxfp8_swizzled --intermediate 32 --tokens 16 --json"
CASES = [("all_to_all", "mxfp8_swizzled"), ("one_sided", "mxfp8_swizzled")]

# Starts two tasks with the variables that srun sets.
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
export SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
"""


def test_torchrun():
    report = report_of(run_script("torchrun.sh", f"{SMALL} --transport all_to_all,one_sided", RANKS=2))
    assert (report["world"]["description"], passed(report)) == ("2 ranks on the CPU, started by torchrun", CASES)


@pytest.mark.mpirun
def test_mpirun():
    report = report_of(run_script("mpirun.sh", f"{SMALL} --transport all_to_all", RANKS=2))
    assert (report["world"]["description"], passed(report)) == ("2 ranks on the CPU, started by mpirun", CASES[:1])


@pytest.mark.slow
@pytest.mark.mpirun
def test_an_error_under_mpirun_is_printed_before_the_ranks_are_stopped():
    outcome = run_script("mpirun.sh", f"{SMALL} --ranks 3", RANKS=2)
    assert outcome.returncode == 2 and "Traceback" not in outcome.stderr
    assert json.JSONDecoder().raw_decode(outcome.stdout)[0]["error"]["message"].startswith("--ranks is 3, but mpirun")


def test_slurm_variables(tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    # Job 0 takes port 20000 + its step.
    step = free_port(range(20000 + os.getpid() % 5000, 30000)) - 20000
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": 0, "SLURM_STEP_ID": step}
    report = report_of(run_script("slurm.sbatch", f"{SMALL} --transport auto", **variables))
    assert (report["world"]["description"], passed(report)) == ("2 ranks on the CPU, started by slurm", CASES[:1])


def test_virtual_ranks_are_refused_under_a_launcher(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "can't run under torchrun" in invoke_json("verify --virtual", exit_code=2)["error"]["message"]


@pytest.fixture
def two_nodes():
    """Runs a command on two nodes: new network namespaces that are wired to each other, and to nothing else."""
    names = [f"ep-comm-test-{os.getpid()}-{node}" for node in range(2)]

    def ip(arguments):
        subprocess.run(["ip", *arguments.split()], check=True)

    def run(arguments, ranks_per_node):
        shared = {"NODES": 2, "RANKS_PER_NODE": ranks_per_node, "MASTER_ADDR": "10.0.0.1", "GLOO_SOCKET_IFNAME": "wire"}
        script = ["bash", ROOT / "launch/torchrun_nodes.sh", *arguments.split()]
        commands = [["ip", "netns", "exec", name, *script] for name in names]
        return finish(*(start(command, NODE_RANK=node, **shared) for node, command in enumerate(commands)))

    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for node, name in enumerate(names):
            ip(f"-n {name} address add 10.0.0.{node + 1}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield run
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.network_namespaces
def test_auto_picks_two_level_between_two_nodes(two_nodes):
    first, second = two_nodes(f"{SMALL} --transport auto", ranks_per_node=2)
    report = report_of(first)
    assert (second.returncode, second.stdout) == (0, "")
    assert (report["world"]["ranks"], report["world"]["hosts"], passed(report)) == (4, 2, [("two_level", CASES[0][1])])
    assert report["cases"][0]["transport_reason"].startswith("the ranks are on different hosts")


@pytest.mark.slow
@pytest.mark.network_namespaces
def test_peer_memory_is_refused_between_two_nodes(two_nodes):
    for outcome in two_nodes(f"{SMALL} --transport one_sided", ranks_per_node=1):
        assert outcome.returncode != 0
        assert "one_sided is unavailable: it needs peer memory, but the ranks are on different hosts" in outcome.stderr
