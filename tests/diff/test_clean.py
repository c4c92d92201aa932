"""Right runs raise no alarm, alone or against each other."""

import dataclasses
import random

import pytest
import torch

import ep_comm
from ep_comm.diff.diagnosis import diagnose
from ep_comm.testing import run_ranks
from tests.diff.runs import Run, model

SEEDS = range(100)
VARIANTS = (
    {"hidden": 128},
    {"hidden": 160, "config": {"placement": "round_robin", "combine_format": "mxfp8", "dtype": torch.float16}},
    {"hidden": 100, "config": {"padded_size": 128, "output_size": 128, "dtype": torch.float32}},
)


def seeded(seed, ranks, calls):
    """The first 48 seeds pair every format with every transport."""
    chance, formats, transports = random.Random(seed), ep_comm.FORMATS, ep_comm.TRANSPORTS
    counts = [chance.randint(0, 8) for _ in range(ranks)]
    counts[seed % ranks] |= 1
    choices = formats[seed % len(formats)], transports[seed // len(formats) % len(transports)], tuple(counts)
    return Run(*choices, capacity=9, seed=seed, steps=calls, layers=calls, **chance.choice(VARIANTS))


def record_all(folder, ranks, calls):
    for seed in SEEDS:
        seeded(seed, ranks, calls).in_processes(folder / str(seed))


@pytest.mark.parametrize(("ranks", "calls"), [(2, 1), pytest.param(3, 2, marks=pytest.mark.slow)])
def test_100_clean_runs_raise_no_alarm(tmp_path, ranks, calls):
    run_ranks(record_all, ranks, tmp_path, ranks, calls, device="cpu")
    for seed in SEEDS:
        run = seeded(seed, ranks, calls)
        tokens, format = sum(run.counts), ep_comm.FORMATS[seed * 5 % 11]
        alone = dataclasses.replace(
            run, format=format, transport="all_to_all", counts=(tokens,), capacity=32, config={}
        )
        reference = alone.in_threads(tmp_path / f"alone{seed}")
        diagnosis = diagnose(reference, tmp_path / str(seed), model=model(run.hidden))
        assert diagnosis.ok and not diagnosis.notes, f"{run}\n{diagnosis.text}"
        assert diagnosis.checked_rows["compared"] == tokens * calls**2
        assert diagnosis.checked_rows["against fp32"] >= diagnosis.checked_rows["summed"] == 2 * tokens * calls**2
