"""The releases of torch and Triton that these kernels have run on. Their private API may differ in any other."""

import torch
import triton

HAVE_RUN = {"torch": ("2.11", "2.13"), "triton": ("3.6", "3.7", "3.8", "3.9")}


def untested() -> list[str]:
    """A sentence for each package that is installed in another release."""
    installed = {"torch": str(torch.__version__), "triton": triton.__version__}
    return [
        f"ep_comm has run with {name} {', '.join(releases)}, but this is {name} {installed[name]}"
        for name, releases in HAVE_RUN.items()
        if ".".join(installed[name].split(".")[:2]) not in releases
    ]
