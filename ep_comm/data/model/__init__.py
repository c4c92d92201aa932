"""Finding a model's folder, and what its config.json says about its experts. Private."""

__all__: list[str] = []
