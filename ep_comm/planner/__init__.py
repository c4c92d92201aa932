"""`balance`: from the experts' load to a placement table. It runs on the host, and talks to no rank. Private."""

__all__: list[str] = []
