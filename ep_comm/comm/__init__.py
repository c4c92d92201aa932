"""`connect` and the communicator: a step's checks, state and errors, above any transport. Private."""

__all__: list[str] = []
