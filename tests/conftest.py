import importlib.util
import os
import shutil
import subprocess

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# With fewer hardware queues than streams, one virtual rank can get stuck behind another that waits for it.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that download a model or take minutes")


def can_make_network_namespaces():
    """Root in a container often can't. The probe's namespace ends with its process."""
    probe = "unshare --net --mount ip link add left type veth peer name right".split()
    has_tools = os.geteuid() == 0 and all(map(shutil.which, ("unshare", "ip")))
    return has_tools and subprocess.run(probe, capture_output=True).returncode == 0


def pytest_collection_modifyitems(config, items):
    unwanted = {"gpu": not torch.cuda.is_available(), "slow": not config.getoption("--slow")}
    unwanted |= {package: importlib.util.find_spec(package) is None for package in ("flashinfer", "vllm")}
    unwanted["spin"] = not (shutil.which("spin") and shutil.which("gcc"))
    unwanted["mpirun"] = not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py"))
    unwanted["network_namespaces"] = not can_make_network_namespaces()
    dropped = {item for item in items if any(drop and item.get_closest_marker(m) for m, drop in unwanted.items())}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test under the interpreter, and again on the GPU where there is one."""
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
