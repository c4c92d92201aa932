"""`MoE`: a whole layer on top of a communicator and experts. Private."""

__all__: list[str] = []
