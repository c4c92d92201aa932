"""Our swizzled scales are, byte for byte, what FlashInfer's own kernel makes of the row-major ones."""

import pytest
import torch

from ep_comm import FORMATS, quantize
from ep_comm.data.formats import encoding_of
from ep_kernels.numerics.scale_layout import SWIZZLED


@pytest.mark.gpu
@pytest.mark.flashinfer
@pytest.mark.parametrize("format", [name for name in FORMATS if encoding_of(name).scale_layout == SWIZZLED])
@pytest.mark.parametrize("hidden", [160, 2880])
def test_equals_block_scale_interleave(format, hidden):
    from flashinfer import block_scale_interleave

    on = {"device": "cuda", "generator": torch.Generator("cuda").manual_seed(0)}
    global_scale = 8.0 if encoding_of(format).has_global_scale else None
    for rows in (1, 33, 127, 128, 129, 1000):
        sizes = torch.exp2(torch.randint(-6, 6, (rows, hidden // 32), **on)).repeat_interleave(32, dim=1)
        x = (torch.randn(rows, hidden, **on) * sizes).bfloat16()
        row_major = quantize(x, format.removesuffix("_swizzled"), global_scale).scales.view(torch.uint8)
        assert len(row_major.unique()) > 1
        ours = quantize(x, format, global_scale).scales.view(torch.uint8)
        assert torch.equal(ours, block_scale_interleave(row_major).flatten())
