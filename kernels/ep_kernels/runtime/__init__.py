"""Compiling, launching and interpreting kernels. Only this folder touches private Triton and torch API. Private."""

import warnings

from ep_kernels.runtime.versions import untested

__all__: list[str] = []

# Here, so that it comes before the error of an import that another release has broken.
if _sentences := untested():
    warnings.warn("; ".join(_sentences) + ". Check this setup with `ep-comm verify`.", RuntimeWarning, stacklevel=2)
