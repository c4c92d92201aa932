"""The tiles that beat the defaults, by shape and bucket. Written by benchmarks/tune_experts.py."""

from typing import Any

HOPPER: dict[str, dict[int, tuple[Any, ...]]] = {
    "float float none 1536x2048": {
        1: (32, 64, 128, 4, 4, 16, True, None),
    },
    "float float none 2048x768": {
        1: (16, 128, 128, 4, 3, 0, True, None),
    },
    "float float none 2880x2880": {
        1: (32, 64, 64, 4, 4, 0, True, None),
    },
    "float float none 4096x7168": {
        0: (16, 128, 128, 4, 3, 0, True, None),
        1: (16, 64, 128, 4, 5, 0, True, None),
    },
    "float float none 5760x2880": {
        1: (32, 128, 64, 4, 5, 0, True, None),
        4: (128, 256, 64, 8, 4, 0, False, None),
    },
    "float float none 7168x2048": {
        1: (32, 128, 64, 4, 5, 0, True, None),
        3: (128, 256, 64, 8, 4, 64, True, None),
    },
    "fp8 e4m3 fp32 1536x2048": {
        0: (16, 256, 128, 4, 3, 0, True, None),
        1: (16, 128, 128, 4, 4, 0, True, None),
        4: (64, 128, 128, 4, 4, 16, False, None),
    },
    "fp8 e4m3 fp32 2048x768": {
        0: (16, 128, 128, 4, 3, 0, True, None),
        1: (16, 128, 128, 4, 4, 0, True, None),
        4: (64, 128, 128, 4, 4, 16, False, None),
    },
    "fp8 e4m3 fp32 2880x2880": {
        0: (16, 64, 128, 4, 4, 0, True, None),
    },
    "fp8 e4m3 fp32 4096x7168": {
        0: (16, 64, 128, 4, 4, 0, True, None),
        1: (16, 128, 128, 4, 3, 0, True, None),
        2: (64, 256, 128, 8, 4, 16, False, None),
        3: (64, 256, 128, 8, 4, 16, False, None),
    },
    "fp8 e4m3 fp32 5760x2880": {
        0: (16, 128, 128, 4, 5, 0, True, None),
        1: (32, 128, 128, 4, 3, 16, True, None),
        3: (64, 256, 128, 8, 4, 16, False, None),
        4: (64, 128, 128, 4, 3, 0, False, 168),
    },
    "fp8 e4m3 fp32 7168x2048": {
        0: (16, 128, 128, 4, 3, 0, True, None),
        1: (16, 128, 128, 4, 4, 0, True, None),
        3: (64, 128, 128, 4, 4, 16, False, None),
    },
    "fragments e2m1 e5m3 1536x2048": {
        0: (16, 128, 128, 4, 4, 0, True, 128),
        1: (16, 128, 128, 4, 4, 0, True, 128),
    },
    "fragments e2m1 e5m3 2048x768": {
        0: (16, 256, 64, 4, 5, 0, True, 168),
        1: (16, 256, 64, 4, 5, 0, True, 168),
        4: (128, 128, 64, 4, 5, 64, True, None),
    },
    "fragments e2m1 e5m3 2880x2880": {
        0: (16, 128, 128, 4, 3, 0, True, 128),
        4: (128, 128, 64, 4, 4, 0, True, None),
    },
    "fragments e2m1 e5m3 4096x7168": {
        0: (16, 128, 128, 4, 3, 0, True, 128),
        1: (16, 128, 128, 4, 5, 0, True, 168),
        2: (64, 128, 128, 4, 3, 32, True, None),
    },
    "fragments e2m1 e5m3 5760x2880": {
        4: (128, 128, 64, 4, 4, 0, True, None),
    },
    "fragments e2m1 e5m3 7168x2048": {
        0: (16, 128, 128, 4, 3, 0, True, 128),
        1: (16, 128, 128, 4, 3, 0, True, 128),
        2: (64, 128, 128, 4, 3, 32, True, None),
        3: (128, 256, 128, 8, 3, 32, True, None),
    },
    "fragments e2m1 e8m0 1536x2048": {
        0: (16, 128, 128, 4, 4, 0, True, 128),
        1: (16, 256, 64, 4, 5, 0, True, 168),
        2: (64, 128, 128, 4, 3, 32, True, None),
        4: (128, 128, 64, 4, 4, 0, True, None),
    },
    "fragments e2m1 e8m0 2048x768": {
        0: (16, 256, 64, 4, 5, 0, True, 168),
        1: (16, 256, 64, 4, 5, 0, True, 168),
        4: (128, 128, 64, 4, 4, 0, True, None),
    },
    "fragments e2m1 e8m0 2880x2880": {
        0: (16, 128, 128, 4, 3, 0, True, 128),
        4: (128, 128, 64, 4, 4, 0, True, None),
    },
    "fragments e2m1 e8m0 4096x7168": {
        0: (16, 128, 128, 4, 3, 0, True, 128),
        1: (16, 128, 128, 4, 5, 0, True, 168),
        2: (64, 128, 128, 4, 3, 32, True, None),
        3: (128, 256, 128, 8, 3, 32, True, None),
    },
    "fragments e2m1 e8m0 5760x2880": {
        4: (128, 128, 64, 4, 4, 0, True, None),
    },
    "fragments e2m1 e8m0 7168x2048": {
        0: (16, 256, 64, 4, 5, 0, True, 168),
        1: (16, 128, 128, 4, 4, 0, True, 128),
        3: (128, 256, 128, 8, 3, 32, True, None),
    },
    "fragments int4 half 1536x2048": {
        0: (16, 128, 128, 4, 3, 0, True, 128),
        1: (16, 256, 64, 4, 5, 0, True, 168),
    },
    "fragments int4 half 2048x768": {
        0: (16, 256, 64, 4, 5, 0, True, 168),
        1: (16, 256, 64, 4, 5, 0, True, 168),
        4: (128, 128, 64, 4, 4, 0, True, None),
    },
    "fragments int4 half 2880x2880": {
        0: (16, 128, 64, 4, 6, 0, True, 96),
        4: (128, 128, 64, 4, 4, 0, True, None),
    },
    "fragments int4 half 4096x7168": {
        1: (16, 128, 128, 4, 5, 0, True, 168),
        3: (128, 128, 64, 4, 4, 0, True, None),
    },
    "fragments int4 half 5760x2880": {
        1: (32, 128, 64, 4, 5, 0, True, 128),
        4: (128, 128, 64, 4, 4, 0, True, None),
    },
    "fragments int4 half 7168x2048": {
        0: (16, 256, 64, 4, 5, 0, True, 168),
        1: (16, 128, 128, 4, 5, 0, True, 168),
        3: (128, 256, 128, 8, 3, 32, True, None),
    },
}
