"""What the compile tests cover. `./run test` runs a sample of their cases, and CI runs --every-case."""

import pytest

SHARED_BYTES = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
"""The most that a program may take. sm_86 gets the same source and tiles as sm_80, which is held to its limit."""
every_generation = pytest.mark.parametrize("sm", SHARED_BYTES)


def assert_fit(kernels, sm):
    assert kernels
    assert {kernel.name: size for kernel in kernels if (size := kernel.metadata.shared) > SHARED_BYTES[sm]} == {}
