"""Runs test bodies on ranks that have vLLM imported.

Importing vLLM takes many seconds and changes torch's settings. So a helper process imports it once, into a fork server
of its own, and pytest's process never does.
"""

import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.forkserver
import os
from concurrent.futures import ProcessPoolExecutor

from ep_comm.testing import run_ranks

HARNESS = "tests.integrations.vllm_harness"
# Without an address of its own, vLLM looks for a route to the internet.
ENVIRONMENT = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING"}


def _start_fork_server():
    os.environ.update(ENVIRONMENT, VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
    os.environ.pop("EP_COMM_TRANSPORT", None)
    multiprocessing.set_forkserver_preload(["ep_comm.testing", HARNESS, "tests.preload"])
    multiprocessing.forkserver.ensure_running()


@functools.cache
def _launcher():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_fork_server)


def _run_body(module, name, parameters):
    getattr(importlib.import_module(module), name).__wrapped__(importlib.import_module(HARNESS), **parameters)


def on_ranks(count, may_die=()):
    """The body gets the harness module, then the test's parameters. Each rank is a fresh process."""

    def decorate(body):
        @functools.wraps(body)
        def test(**parameters):
            job = (_run_body, count, body.__module__, body.__name__, parameters)
            _launcher().submit(run_ranks, *job, device="cpu", timeout_s=240, may_die=may_die).result()

        test.__signature__ = inspect.Signature(list(inspect.signature(body).parameters.values())[1:])
        return test

    return decorate
