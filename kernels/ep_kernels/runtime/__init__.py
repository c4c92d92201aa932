"""Compiling, launching and interpreting kernels. Only this folder touches private Triton and torch API. Private."""

__all__: list[str] = []
