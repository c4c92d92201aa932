"""Right runs raise no alarm, alone or against each other."""

import dataclasses
import random

import pytest
import torch

import ep_comm
from ep_comm.diff.diagnosis import diagnose
from ep_comm.testing import run_ranks
from tests.diff.runs import Run, model

VARIANTS = (
    {"hidden": 128},
    {"hidden": 160, "config": {"placement": "round_robin", "combine_format": "mxfp8", "dtype": torch.float16}},
    {"hidden": 100, "config": {"padded_size": 128, "output_size": 128, "dtype": torch.float32}},
)


def seeded(seed, ranks, calls):
    """Seeds take the formats and the transports in turn, and the first 100 pair each with each."""
    chance, formats, transports = random.Random(seed), ep_comm.FORMATS, ep_comm.TRANSPORTS
    counts = [chance.randint(0, 8) for _ in range(ranks)]
    counts[seed % ranks] |= 1
    choices = (
        formats[seed % len(formats)],
        transports[(seed % len(formats) + seed // len(formats)) % len(transports)],
        tuple(counts),
    )
    return Run(*choices, capacity=9, seed=seed, steps=calls, layers=calls, **chance.choice(VARIANTS))


def record_all(folder, ranks, calls, seeds):
    for seed in range(seeds):
        seeded(seed, ranks, calls).in_processes(folder / str(seed))


@pytest.mark.parametrize(("ranks", "calls", "seeds"), [(2, 1, 15), pytest.param(3, 2, 100, marks=pytest.mark.slow)])
def test_clean_runs_raise_no_alarm(tmp_path, ranks, calls, seeds):
    run_ranks(record_all, ranks, tmp_path, ranks, calls, seeds, device="cpu")
    for seed in range(seeds):
        run = seeded(seed, ranks, calls)
        tokens, format = sum(run.counts), ep_comm.FORMATS[seed * 7 % len(ep_comm.FORMATS)]
        alone = dataclasses.replace(
            run, format=format, transport="all_to_all", counts=(tokens,), capacity=32, config={}
        )
        reference = alone.in_threads(tmp_path / f"alone{seed}")
        diagnosis = diagnose(reference, tmp_path / str(seed), model=model(run.hidden))
        assert diagnosis.ok and not diagnosis.notes, f"{run}\n{diagnosis.text}"
        assert diagnosis.checked_rows["compared"] == tokens * calls**2
        assert diagnosis.checked_rows["against fp32"] >= diagnosis.checked_rows["summed"] == 2 * tokens * calls**2
