"""Which tests a run leaves out: those that this machine can't run, and most cases of a product of parameters."""

import collections
import functools
import importlib.util
import itertools
import os
import shutil
import subprocess

import torch


def _without_package(name):
    return None if importlib.util.find_spec(name) else f"{name} is not installed"


def _without_programs(*names):
    return next((f"{name} is not on PATH" for name in names if not shutil.which(name)), None)


def _without_network_namespaces():
    """Root in a container often can't make one. The probe's namespace ends with its process."""
    if reason := "this is not root" if os.geteuid() else _without_programs("unshare", "ip"):
        return reason
    probe = "unshare --net --mount ip link add left type veth peer name right".split()
    return "this machine refuses to make one" if subprocess.run(probe, capture_output=True).returncode else None


NEEDS = {
    "gpu": lambda: None if torch.cuda.is_available() else "torch sees no CUDA device",
    "cuda_build": lambda: None if torch.version.cuda else "torch is built without CUDA",
    "flashinfer": lambda: _without_package("flashinfer"),
    # vLLM has a copy of its own.
    "deep_gemm": lambda: _without_package("vllm") and _without_package("deep_gemm"),
    "vllm": lambda: _without_package("vllm"),
    "vllm_server": lambda: _without_package("vllm") or _without_package("fastapi"),
    "sglang": lambda: _without_package("sglang"),
    "peft": lambda: _without_package("peft"),
    "quantizers": lambda: next(filter(None, map(_without_package, ("auto_round", "gptqmodel", "modelopt"))), None),
    "spin": lambda: _without_programs("spin", "gcc"),
    "mpirun": lambda: _without_programs("mpirun") or _without_package("mpi4py"),
    "network_namespaces": _without_network_namespaces,
}
"""For each marker, why this machine can't run its tests, or None."""


@functools.cache
def left_out(slow):
    """The markers whose tests won't run, with the reasons."""
    reasons = {marker: why_not() for marker, why_not in NEEDS.items()}
    reasons["slow"] = None if slow else "pass --slow, which also runs every case of a product of parameters"
    return {marker: reason for marker, reason in reasons.items() if reason}


def cover(cases, strength):
    """The indices of a few `cases` (tuples) that hold every combination of `strength` values that any case holds."""
    combinations = [set(itertools.combinations(enumerate(case), strength)) for case in cases]
    missing, uses, chosen = set().union(*combinations), collections.Counter(), []

    def merit(index):
        return len(combinations[index] & missing), -sum(uses[value] for value in enumerate(cases[index]))

    while missing:
        chosen.append(best := max(range(len(cases)), key=merit))
        missing -= combinations[best]
        uses.update(enumerate(cases[best]))
    return sorted(chosen)


def _case(item):
    """A value for each `parametrize` of the test. Parameters need not be hashable, so their identity stands in."""
    lists = (mark.args[0] for mark in item.iter_markers("parametrize"))
    names = (names.replace(",", " ").split() if isinstance(names, str) else names for names in lists)
    return tuple(tuple(id(item.callspec.params[name]) for name in together) for together in names)


def _thinned(items):
    cases = list(map(_case, items))
    strength = 1 if items[0].get_closest_marker("diagonal") else 2
    if len(cases[0]) > strength:
        items = [items[index] for index in cover(cases, strength)]
    if (sample := items[0].get_closest_marker("sample")) and len(items) > (count := sample.args[0]):
        items = [items[index * (len(items) - 1) // max(count - 1, 1)] for index in range(count)]
    return items


def nearly_every_case(items):
    """For --every-case: all but the cases that a test marked `pairs` can do without."""
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.get_closest_marker("pairs") and item.nodeid.partition("[")[0]].append(item)
    kept = set(tests.pop(None, ()))
    return kept | {cases[index] for cases in tests.values() for index in cover(list(map(_case, cases)), 2)}


def representatives(items):
    """The cases that stand for all outside --slow. The CPU and the GPU each get their own."""
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0], item.get_closest_marker("gpu") is None].append(item)
    return {item for cases in tests.values() for item in (_thinned(cases) if len(cases) > 1 else cases)}
