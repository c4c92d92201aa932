"""The things that the other folders pass around: settings, placements, formats, batches, weights and errors.

Private.
"""

__all__: list[str] = []
