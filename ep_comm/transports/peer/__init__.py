"""The transports whose kernels write into other ranks' memory. Private."""

__all__: list[str] = []
