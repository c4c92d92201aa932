"""Number formats: encodings, scale layouts, quantizing and dequantizing. Private."""

__all__: list[str] = []
