"""Reads the experts of a Hugging Face checkpoint into the canonical weight record."""
