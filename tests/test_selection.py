"""The choice of tests is itself tested: a case that it dropped by mistake would fail nothing."""

import itertools
import types

import pytest

from tests import conftest, selection


@pytest.mark.parametrize(("strength", "most"), [(1, 7), (2, 30)])
def test_a_cover_is_small_and_holds_every_combination(strength, most):
    cases = [case for case in itertools.product(range(4), range(7), range(3), range(2)) if case[:2] != (0, 0)]
    chosen = [cases[index] for index in selection.cover(cases, strength)]
    assert len(chosen) <= most
    for axes in itertools.combinations(range(4), strength):
        held, all_there_are = ({tuple(case[axis] for axis in axes) for case in some} for some in (chosen, cases))
        assert held == all_there_are


@pytest.mark.parametrize(
    ("required", "message"), [("vllm,gpu", "--require gpu, but .*: no such thing"), ("tpu", "can't be 'tpu'")]
)
def test_a_required_marker_that_cannot_run_stops_the_run(monkeypatch, required, message):
    monkeypatch.setattr(selection, "left_out", lambda slow: {"gpu": "no such thing"})
    with pytest.raises(pytest.UsageError, match=message):
        conftest.pytest_configure(types.SimpleNamespace(getoption={"--slow": False, "--require": required}.get))
