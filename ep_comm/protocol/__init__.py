"""What every transport says and reports: a step's header, and fault records. Private."""

__all__: list[str] = []
