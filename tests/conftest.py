import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from ep_comm.testing import _processes
from tests import selection

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# With fewer hardware queues than streams, one virtual rank can get stuck behind another that waits for it.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
_processes.PRELOADED.append("tests.preload")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests, and every case of the others")
    parser.addoption("--every-case", action="store_true", help="run nearly every case, but not the slow tests")
    parser.addoption("--require", default="", metavar="MARKERS", help="fail unless these can run, as in gpu,vllm")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Two for a whole run on the CPU. Tests on a GPU would take each other's memory."""
    is_whole = config.args_source != pytest.Config.ArgsSource.ARGS
    return 2 if is_whole and not torch.cuda.device_count() else 0


def pytest_configure(config):
    left_out, known = selection.left_out(config.getoption("--slow")), [*selection.NEEDS, "slow"]
    for marker in config.getoption("--require").replace(",", " ").split():
        if marker not in known:
            raise pytest.UsageError(f"--require can't be {marker!r}; the choices are {', '.join(known)}")
        if marker in left_out:
            raise pytest.UsageError(f"--require {marker}, but those tests can't run: {left_out[marker]}")


# Last, so that the cases are chosen among those that -k and -m have left.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    slow = config.getoption("--slow")
    runnable = [item for item in items if not any(map(item.get_closest_marker, selection.left_out(slow)))]
    if not slow and config.args_source != pytest.Config.ArgsSource.ARGS:
        runnable = [item for item in runnable if not item.get_closest_marker("long_compile")]
    choose = selection.nearly_every_case if config.getoption("--every-case") else selection.representatives
    kept = set(runnable) if slow else choose(runnable)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
    # Otherwise every full collection walks all of torch again.
    gc.freeze()
    config.add_cleanup(gc.unfreeze)


def pytest_terminal_summary(terminalreporter, config):
    for marker, reason in selection.left_out(config.getoption("--slow")).items():
        terminalreporter.write_line(f"left out, marked {marker}: {reason}", yellow=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test under the interpreter, and again on the GPU where there is one."""
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
