"""The transports that call NCCL or gloo. Private."""

__all__: list[str] = []
