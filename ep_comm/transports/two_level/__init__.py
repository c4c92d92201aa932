"""The transport for several islands: NCCL between them, and peer memory inside each. Private."""

__all__: list[str] = []
