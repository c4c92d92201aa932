"""The tiles that beat the defaults, by shape and bucket. Written by benchmarks/tune_experts.py."""

from typing import Any

HOPPER: dict[str, dict[int, tuple[Any, ...]]] = {}
