import runpy
from pathlib import Path

import pytest

from ep_comm.testing import run_ranks


def run_the_example():
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "deep_gemm_experts.py"), run_name="__main__")


@pytest.mark.gpu
@pytest.mark.deep_gemm
def test_deep_gemm_reads_our_batches_in_place_and_matches_fp32():
    """The example asserts both."""
    run_ranks(run_the_example, 2)
