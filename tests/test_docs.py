"""The code in the docs runs as it is printed."""

import contextlib
import io
import re
from pathlib import Path

import pytest

from ep_comm.testing import run_ranks

DOCS = Path(__file__).parents[1] / "docs"


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


def printed_by(code):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code, {"__name__": "__main__"})
    return output.getvalue()


def test_the_readme(device):
    (code,) = python_blocks("../README.md")
    printed = run_ranks(printed_by, 2, f"{code}\nassert 0.02 < y.float().std() < 1", device=device)
    assert printed[1] == "rank 1 serves experts [4, 5, 6, 7], and got [5, 256]\n"


def test_the_embedding_page(device):
    (code,) = python_blocks("embedding.md")
    assert run_ranks(printed_by, 2, code, device=device) == ["rank 0: 3 tokens match\n", "rank 1: 4 tokens match\n"]


@pytest.mark.slow
def test_the_transformers_page():
    first, second = run_ranks(printed_by, 2, python_blocks("transformers.md")[0])
    assert "Paris" in first and "four" in second, (first, second)
