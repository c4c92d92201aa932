"""What the ranks' fork server does once, so that no rank has to: about 2.5 s of each one's start."""

import atexit
import gc
import importlib
import os
import pkgutil

import torch
import triton

import ep_kernels
from ep_kernels.runtime import interpreter

# An import that asked CUDA itself for its devices would make CUDA unusable after the fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

# torch imports these two on the first assert_close, and on the first use_deterministic_algorithms.
for name in ("torch.distributed.tensor", "torch._inductor.config", "torch.testing", "pytest", "hypothesis"):
    importlib.import_module(name)
torch.testing.assert_close(0, 0)

interpreter._patches()
for found in pkgutil.walk_packages(ep_kernels.__path__, "ep_kernels."):
    if found.name.split(".")[1] in ("comm", "numerics"):
        for value in list(vars(importlib.import_module(found.name)).values()):
            if isinstance(value, triton.JITFunction):
                interpreter._rewritten(value.fn)

# A collection in a rank would copy every page that it walks.
gc.freeze()
atexit.register(gc.unfreeze)
