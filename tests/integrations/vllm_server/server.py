"""One `vllm serve` on the loopback address, and its client."""

import collections
import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

from tests.integrations.vllm_server import plugin

ROOT = Path(__file__).parents[3]
TOP_TOKENS = 20
REQUEST_TIMEOUT_S = 120

_HTTP_FLAGS = "--served-model-name check --host 127.0.0.1 --return-tokens-as-token-ids"
ENGINE_FLAGS = """
    --skip-tokenizer-init --max-model-len 512 --max-num-seqs 8 --max-num-batched-tokens 512 --no-enable-prefix-caching
    --gpu-memory-utilization 0.05 --kv-cache-memory-bytes 268435456 --no-numa-bind
"""
ENVIRONMENT = {
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


class Failed(Exception):
    pass


class Server:
    def __init__(self, case, model_folder, folder, port, timeout_s):
        """Takes `port` and up to three more. `timeout_s` is ep_comm's."""
        self.case, self.model_folder, self.folder, self.port, self.timeout_s = (
            case,
            model_folder,
            folder,
            port,
            timeout_s,
        )
        self.log, self._orders = folder / "server.log", 0

    def __enter__(self):
        case, folder = self.case, self.folder
        declare_plugins(folder)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("EP_COMM_")}
        paths = [str(folder), str(ROOT), str(ROOT / "kernels"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        settings = {
            plugin.FOLDER_VARIABLE: str(folder),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "EP_COMM_TIMEOUT_S": str(self.timeout_s),
        }
        if case.sleeps:
            settings["VLLM_SERVER_DEV_MODE"] = "1"
        if case.recorded:
            settings["EP_COMM_RECORD"] = str(folder / "recording")
            settings["EP_COMM_RECORD_START_FILE"] = str(folder / "record_now")
            settings["EP_COMM_RECORD_STEPS"] = "0-71"
        with self.log.open("w") as log:
            environment = inherited | ENVIRONMENT | _caches(folder) | settings | case.environment
            options = {"env": environment, "stdout": log, "stderr": log, "start_new_session": True}
            self._processes = [subprocess.Popen(command, **options) for command in self._commands()]
        return self

    def _commands(self):
        case = self.case
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(self.model_folder)]
        command += f"{_HTTP_FLAGS} {ENGINE_FLAGS} {case.flags}".split()
        if case.replicas > 1:
            command += f"--data-parallel-size {case.replicas} --data-parallel-rpc-port {self.port + 3}".split()
            command += ["--enable-expert-parallel", "--api-server-count", "1"]
        return [command + own.split() for own in self._own_flags()]

    def _own_flags(self):
        """With fault tolerance, each replica is a `vllm serve` of its own."""
        if not self.case.recovery:
            return [f"--port {self.port}"]
        shared = "--enable-fault-tolerance --data-parallel-address 127.0.0.1"
        shared += f" --cpu-distributed-timeout-seconds {self.timeout_s + 15:.0f}"
        return [f"{shared} --port {self.port + rank} --data-parallel-rank {rank}" for rank in range(self.case.replicas)]

    def __exit__(self, *_):
        self.kill()
        for process in self._processes:
            process.wait()

    def kill(self):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def last_words(self):
        """The end of the first traceback, since later ones only say that the engine died, and the end of the log."""
        lines = self.log.read_text(errors="replace").splitlines() if self.log.exists() else []
        lines = [line for line in lines if not re.search(r"[~^]{3}$", line)]
        start = next((i for i, line in enumerate(lines) if "Traceback" in line and "WARNING" not in line), len(lines))
        end = next((i + 1 for i in range(start, len(lines)) if re.search(r"\w(Error|Exception)(: |$)", lines[i])), 0)
        chosen = {*range(max(start, end - 8), end), *range(len(lines))[-5:]}
        return "".join(f"\n    {lines[i][:300]}" for i in sorted(chosen))

    def wait_until_healthy(self, seconds):
        deadline = time.monotonic() + seconds
        while not all(map(self.is_healthy, range(len(self._processes)))):
            for process in self._processes:
                if process.poll() is not None:
                    raise Failed(f"the server exited with {process.returncode} while starting")
            if time.monotonic() > deadline:
                raise Failed(f"the server did not start within {seconds} s")
            time.sleep(1)

    def is_healthy(self, replica=0):
        with contextlib.suppress(ConnectionError), self._request(replica, "GET", "/health") as response:
            return response.status == 200
        return False

    def call(self, method, path, body=None, replica=0):
        with self._request(replica, method, path, json.dumps(body), {"Content-Type": "application/json"}) as response:
            text = response.read().decode()
        if response.status >= 300:
            raise Failed(f"HTTP {response.status} from {path}: {text}")
        return json.loads(text or "null")

    def complete(self, prompts, tokens, replica):
        """For each prompt, its greedy tokens, and at each of them the likeliest tokens' log-probabilities."""
        with self._completion(replica, prompt=prompts, max_tokens=tokens, logprobs=TOP_TOKENS) as response:
            if response.status != 200:
                raise Failed(f"HTTP {response.status}: {response.read().decode()}")
            choices = sorted(json.load(response)["choices"], key=lambda choice: choice["index"])
        return [
            {"tokens": choice["logprobs"]["tokens"], "top": choice["logprobs"]["top_logprobs"]} for choice in choices
        ]

    def stream(self, prompt, tokens, replica):
        """The tokens that arrive, and the error that ends them, or None. No log-probabilities: NaN would fail there."""
        received, options = [], {"prompt": prompt, "max_tokens": tokens, "stream": True, "return_token_ids": True}
        try:
            with self._completion(replica, **options) as response:
                if response.status != 200:
                    return received, f"HTTP {response.status}"
                for line in response:
                    if line.startswith(b"data: {"):
                        event = json.loads(line.removeprefix(b"data: "))
                        if "error" in event:
                            return received, f"error {event['error']['code']}"
                        received += event["choices"][0]["token_ids"]
                        if event["choices"][0]["finish_reason"] == "length":
                            return received, None
        except (ConnectionError, http.client.IncompleteRead):
            pass
        return received, "a broken stream"

    def order(self, name, **arguments):
        """Have every worker call the plugin's `name`. Returns the sum of the counts that they give."""
        self._orders += 1
        plugin.write_json(self.folder / f"{self._orders}.order", {"name": name, **arguments})
        # Only a step makes a worker look.
        self.complete([[1]], 2, replica=0)
        return self.replies(self._orders)

    def replies(self, order):
        replies = [json.loads(path.read_text()) for path in self.folder.glob(f"{order}.*.done")]
        if len(replies) != self.case.replicas * self.case.workers_per_replica:
            raise Failed(f"only {len(replies)} workers carried out order {order}")
        return sum(map(collections.Counter, replies), collections.Counter())

    def _completion(self, replica, **options):
        body = json.dumps({"model": "check", "temperature": 0, "ignore_eos": True, **options})
        headers = {"Content-Type": "application/json"}
        if self.case.replicas > len(self._processes):
            headers["X-data-parallel-rank"] = str(replica)
        return self._request(replica, "POST", "/v1/completions", body, headers)

    @contextlib.contextmanager
    def _request(self, replica, *request):
        port = self.port + replica % len(self._processes)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=REQUEST_TIMEOUT_S)) as link:
            link.request(*request)
            yield link.getresponse()


def _caches(folder):
    """Servers share the caches that are keyed by content and written whole. torch.compile's is neither."""
    own, shared = folder / "cache", folder.parent / "cache"
    own.mkdir()
    # Without an entry here, a server starts another process to import the model's class.
    (shared / "modelinfos").mkdir(parents=True, exist_ok=True)
    (own / "modelinfos").symlink_to(shared / "modelinfos")
    kernels = {"TRITON_CACHE_DIR": shared / "triton", "DG_JIT_CACHE_DIR": shared / "deep_gemm"}
    return {"VLLM_CACHE_ROOT": str(own)} | {name: os.environ.get(name) or str(path) for name, path in kernels.items()}


def declare_plugins(folder):
    """Servers find plugins by their entry points. ep_comm's are repeated here, so that it needn't be installed."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    groups["vllm.general_plugins"]["server_check"] = f"{plugin.__name__}:register"
    groups["vllm.platform_plugins"]["server_check"] = "tests.integrations.vllm_cpu:platform_name"
    lines = [line for group, points in groups.items() for line in (f"[{group}]", *map(" = ".join, points.items()))]
    metadata = folder / "server_check-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: server_check\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("\n".join(lines))
