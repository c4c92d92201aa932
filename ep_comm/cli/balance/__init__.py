"""`ep-comm balance`: plan a placement for each layer of a recorded run."""

__all__: list[str] = []
