"""Recording runs, and finding their faults. Only `ep_comm.record`, `ep-comm diff` and the files' format are public."""

__all__: list[str] = []
