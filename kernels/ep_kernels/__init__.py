"""The Triton kernels of ep_comm. Private: nothing in this package is public API."""

__all__: list[str] = []
