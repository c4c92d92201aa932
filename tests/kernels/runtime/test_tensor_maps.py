"""Tensor maps are encoded once, and not by Triton's launcher."""

import types
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver

from ep_kernels.runtime import launch
from ep_kernels.runtime.async_loads import tensor_map, tensor_map_type


def test_the_c_launcher_gets_what_triton_would_give_it(monkeypatch):
    def fill(*fields):
        return "map", *fields

    utils = types.SimpleNamespace(fill_tma_descriptor=fill, fill_tma_descriptor_tiled=fill)
    monkeypatch.setattr(triton.runtime, "driver", mock.Mock(active=mock.Mock(utils=utils)))
    metadata = {"swizzle": 3, "elem_size": 2, "elem_type": 9, "block_size": [2, 16, 64], "fp4_padded": False}
    descriptor, c_launcher = tensor_map(4096, torch.bfloat16, (5, 32, 64), (2, 16, 64)), mock.Mock()
    signature = {"map": tensor_map_type(torch.bfloat16, (2, 16, 64)), "pair": ("i64", "i32")}
    wrapped = driver.wrap_handle_tensordesc(c_launcher, signature, [metadata])
    assert launch._without_encoding(wrapped) is c_launcher

    ours = [*launch._encoded(descriptor, metadata), (7, 8)]
    assert ours[0][1] == 4096 and ours[1:-1] == [5, 32, 64, 2048, 64, 1]
    if before := getattr(driver, "_BASE_ARGS_FORMAT_LEN", 0):  # Triton 3.6 passes the arguments one by one.
        wrapped(*[None] * before, descriptor, (7, 8))
        assert list(c_launcher.call_args.args[before:]) == ours
    else:
        wrapped(None, (descriptor, (7, 8)))
        assert list(c_launcher.call_args.args[-1]) == ours
