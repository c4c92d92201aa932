"""Reads the experts of a Hugging Face checkpoint into the canonical weight record."""

from ep_comm.checkpoints.loader import load_experts

__all__ = ["load_experts"]
