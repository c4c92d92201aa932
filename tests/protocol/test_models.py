"""Spin searches every interleaving of the peer-memory protocols. docs/protocols.md says what the models leave out."""

import dataclasses
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ep_kernels.comm.layout import RING_DEPTH

pytestmark = pytest.mark.spin

MODELS = Path(__file__).parent
OVERWRITTEN, STALE, DEADLOCK = "overwritten", "stale", "invalid end state"


@dataclasses.dataclass(frozen=True)
class Search:
    output: str

    @property
    def error(self):
        found = re.search(r"^pan:1: (.*)", self.output, re.MULTILINE)
        return found and found[1]

    @property
    def states(self):
        return float(re.search(r"(\S+) states, stored", self.output)[1])

    @property
    def is_complete(self):
        """Spin reports "errors: 0" for a search that it cut short, too."""
        cut_short = re.search(r"not completed|depth too small|out of memory|MEMLIM|VECTORSZ", self.output)
        checks = ("Full statespace search", r"assertion violations\s+\+", r"invalid end states\s+\+")
        return not cut_short and all(re.search(check, self.output) for check in checks)


def search(folder, model, counts, flags=(), depth=10_000, optimize=False, **sizes):
    def run(*command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for source in MODELS.glob("*.pml"):
        shutil.copy(source, folder)
    sizes |= {"counts": sum(1 << count for count in counts), "most_tokens": max(counts), "ring_depth": RING_DEPTH.value}
    defines = [*(f"{name}={value}" for name, value in sizes.items()), *flags]
    run("spin", *(f"-D{define.upper()}" for define in defines), "-a", f"{model}.pml")
    run("gcc", "-O1" if optimize else "-O0", "-w", "-DSAFETY", "-DNOFAIR", "-DMEMLIM=2048", "-o", "pan", "pan.c")
    return Search(run("./pan", "-n", f"-m{depth}", "-w22"))


def one_sided(ranks, rounds, counts, senders=1, flags=()):
    return dict(model="one_sided", ranks=ranks, rounds=rounds, counts=counts, senders=senders, flags=flags)


def two_sided(ranks, rounds, counts, programs=(1, 1), channels=1, window=8, flags=()):
    sizes = dict(channels=channels, window=window, first_programs=programs[0], other_programs=programs[1])
    return dict(model="two_sided", ranks=ranks, rounds=rounds, counts=counts, flags=flags, **sizes)


def by_pick(*sizes, **options):
    return one_sided(*sizes, **options) | {"model": "by_pick"}


def small_steps(rounds, flags=(), counts=(0, 1)):
    return dict(model="small_steps", ranks=2, rounds=rounds, counts=counts, flags=flags)


def one_launch(programs, rounds=2, flags=()):
    sizes = dict(first_programs=programs[0], other_programs=programs[1])
    return dict(model="one_launch", ranks=2, rounds=rounds, counts=(0, 1), flags=flags, **sizes)


def lanes(ranks, flags=()):
    return dict(model="lanes", ranks=ranks, rounds=2, counts=(1,), multiprocessors=5, flags=flags)


def recovery(rounds, flags=()):
    return dict(model="recovery", rounds=rounds, counts=(1,), flags=flags)


SHORT = {"optimize": False}
"""For a search that takes less time than gcc's optimizer."""

SOUND = {
    "recovery": recovery(1),
    "one_sided, 2 ranks, 2 senders": one_sided(2, 3, (0, 1, 2), senders=2, flags=["refusals"]),
    "one_sided, 3 ranks": one_sided(3, 3, (0, 1), flags=["refusals"]),
    "one_sided, 2 ranks, timeouts": one_sided(2, 2, (0, 2), senders=2, flags=["timeouts"]),
    "by pick, 2 ranks, 2 senders": by_pick(2, 3, (0, 2), senders=2, flags=["refusals", "skips"]),
    "by pick, 2 ranks, timeouts": by_pick(2, 2, (0, 2), senders=2, flags=["timeouts"]),
    "small steps": small_steps(3, counts=(1,)),
    "small steps, mismatches": small_steps(2, ["mismatches"], counts=(1,)),
    "one launch, refusals": one_launch((2, 2), flags=["refusals"]) | SHORT,
    "one launch, 3 programs": one_launch((3, 1)) | SHORT,
    "one launch, 1 step, timeouts": one_launch((2, 1), 1, ["timeouts"]) | SHORT,
    "two lanes, 3 ranks": lanes(3),
    "two_sided, 2 ranks, timeouts": two_sided(2, 2, (0, 1, 4), flags=["timeouts"]),
    "two_sided, 2 ranks, windows": two_sided(2, 3, (0, 1, 3, 5), window=2),
    "two_sided, 2 ranks": two_sided(2, 3, (0, 1, 2, 3, 5), flags=["refusals"]),
    "two_sided, 2 ranks, unequal grids": two_sided(2, 2, (0, 3), programs=(2, 1)),
    "two_sided, 2 ranks, 2 channels": two_sided(2, 3, (0, 1, 6), channels=2),
}


LARGE = {
    "two_sided, 3 ranks": two_sided(3, 3, (0, 3)),
    "recovery, 2 steps": recovery(2),
    "one_sided, 3 steps, timeouts": one_sided(2, 3, (0, 1, 2), senders=2, flags=["timeouts"]),
    "one_sided, 3 ranks, timeouts": one_sided(3, 2, (1,), flags=["timeouts"]),
    "by pick, 3 ranks": by_pick(3, 3, (0, 1), flags=["refusals"]),
    "small steps, refusals": small_steps(3, ["refusals"]),
    "small steps, timeouts": small_steps(2, ["timeouts"]),
    "one launch, 3 steps": one_launch((2, 2), 3, ["refusals"]),
    "one launch, 3 and 2 programs": one_launch((3, 2)),
    "one launch, timeouts": one_launch((2, 2), flags=["timeouts"]),
    "one launch, replays after a fault": one_launch((2, 1), flags=["timeouts", "refusals", "bad_ids", "replays"]),
}


@pytest.mark.parametrize("name", [*SOUND, *(pytest.param(name, marks=pytest.mark.slow) for name in LARGE)])
def test_no_deadlock_no_overwrite_and_no_stale_read(name, tmp_path):
    result = search(tmp_path, **{"optimize": True} | (SOUND | LARGE)[name])
    print(f"{name}: {result.states:,.0f} states")
    assert result.error is None and "errors: 0" in result.output, result.output
    assert result.is_complete, result.output
    assert result.states > 10_000, "the model hardly moved"


@pytest.mark.parametrize(
    ("model", "safeguard", "failures"),
    [
        ("one_sided", "arrived", [STALE]),
        ("one_sided", "ready", [STALE, OVERWRITTEN]),
        ("one_sided", "arrival_count", [STALE]),
        ("one_sided", "farewell", [DEADLOCK]),
        ("one_sided", "voiding", [STALE]),
        ("one_sided", "stream_order", [STALE, OVERWRITTEN]),
        ("by_pick", "arrived", [STALE, OVERWRITTEN]),
        ("by_pick", "ready", [STALE, OVERWRITTEN]),
        ("by_pick", "arrival_count", [STALE]),
        ("by_pick", "dead_rows", [STALE, OVERWRITTEN]),
        ("small_steps", "emptying", [STALE]),
        ("small_steps", "publishing", [DEADLOCK]),
        ("small_steps", "second_copy", [DEADLOCK, "faulted"]),
        ("small_steps", "ready", [STALE, OVERWRITTEN, DEADLOCK]),
        ("small_steps", "started", [DEADLOCK]),
        ("lanes", "waiter_limit", [DEADLOCK]),
        ("lanes", "late_launch", [DEADLOCK]),
        ("two_sided", "arrived", [STALE]),
        ("two_sided", "ready", [OVERWRITTEN]),
        ("two_sided", "posted", [STALE]),
        ("two_sided", "credits", [OVERWRITTEN]),
        ("two_sided", "saved_counts", [STALE, OVERWRITTEN, DEADLOCK]),
        ("two_sided", "send_limit", [DEADLOCK]),
        ("two_sided", "farewell", [DEADLOCK]),
        ("recovery", "new_memory", [STALE, DEADLOCK]),
        ("recovery", "gone_flags", [DEADLOCK]),
        ("recovery", "common_start", [DEADLOCK]),
    ],
)
def test_a_protocol_fails_without_a_safeguard(model, safeguard, failures, tmp_path):
    trouble = {"farewell": ["refusals"], "voiding": ["timeouts"], "dead_rows": ["timeouts"], "started": ["mismatches"]}
    flags = [f"without_{safeguard}", *trouble.get(safeguard, [])]
    models = (
        one_sided(2, 2, (0, 2), 2, flags),
        by_pick(2, 2, (0, 2), 2, flags),
        two_sided(2, 2, (0, 4), flags=flags),
        lanes(2, flags),
        small_steps(3, flags),
        recovery(1, flags),
    )
    result = search(tmp_path, **next(sizes for sizes in models if sizes["model"] == model))
    assert any(failure in (result.error or "") for failure in failures), result.output


@pytest.mark.parametrize(
    ("safeguard", "programs", "rounds", "trouble", "failure"),
    [
        ("informed", (2, 2), 1, [], DEADLOCK),
        # Of two programs, one would hold the first GEMM while the other waits in the second, and none draws `ready`.
        ("first_gemm", (3, 1), 2, [], OVERWRITTEN),
        ("takers_end", (2, 2), 1, ["timeouts"], DEADLOCK),
        ("verdict", (2, 1), 1, ["timeouts"], DEADLOCK),
    ],
)
def test_one_launch_fails_without_a_safeguard(safeguard, programs, rounds, trouble, failure, tmp_path):
    result = search(tmp_path, **one_launch(programs, rounds, [f"without_{safeguard}", *trouble]))
    assert failure in (result.error or ""), result.output


def test_a_search_that_was_cut_short_is_noticed(tmp_path):
    result = search(tmp_path, **one_sided(2, 2, (0, 1)), depth=20)
    assert "errors: 0" in result.output and not result.is_complete
