"""Shows tests which of our kernels run."""

import contextlib

import pytest

from ep_kernels.runtime.launch import Bound


@contextlib.contextmanager
def launched_kernels():
    """Yields a list that gets the name of each launch, by any thread."""
    names, launch = [], Bound.__call__

    def noted(bound, *args):
        names.append(bound._kernel.fn.__name__)
        launch(bound, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bound, "__call__", noted)
        yield names
