"""Who the ranks are: their launcher, their group and their machines. Private."""

__all__: list[str] = []
