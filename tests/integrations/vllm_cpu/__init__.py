"""Lets vLLM's GPU wheel serve real models on the CPU: its Triton kernels are interpreted, and attention is torch."""

import os

ENVIRONMENT = {"SERVE_ON_THE_CPU": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def platform_name():
    return f"{__name__}.platform.InterpretedPlatform" if "SERVE_ON_THE_CPU" in os.environ else None
