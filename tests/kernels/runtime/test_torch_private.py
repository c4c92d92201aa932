import numpy as np
import pytest
import torch

from ep_kernels.runtime.torch_private import empty


@pytest.mark.parametrize("inference", [False, True])
def test_empty_gives_what_torch_gives(device, inference):
    def facts(tensor):
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_inference()

    for shape in (3,), (2, 0, 5), (4, 1, np.int64(7)):
        with torch.inference_mode(inference):
            ours, theirs = empty(shape, torch.int32, device), torch.empty(shape, dtype=torch.int32, device=device)
        assert facts(ours) == facts(theirs)
        assert ours.untyped_storage().nbytes() == theirs.nbytes
