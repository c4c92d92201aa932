"""`ep-comm bench`, and the timers that the benchmarks share with it. Private."""

__all__: list[str] = []
