"""The newest releases of torch and Triton that these kernels have run on. A later one may change its private API."""

import torch
import triton

NEWEST_KNOWN = {"torch": (2, 16), "triton": (3, 9)}


def untested() -> list[str]:
    """A sentence for each package that is installed in a later release."""
    installed = {"torch": str(torch.__version__), "triton": triton.__version__}
    return [
        f"ep_comm has run with {name} up to {major}.{minor}, but this is {name} {installed[name]}"
        for name, (major, minor) in NEWEST_KNOWN.items()
        if tuple(map(int, installed[name].split(".")[:2])) > (major, minor)
    ]
