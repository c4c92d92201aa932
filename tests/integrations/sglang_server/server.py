"""One SGLang server on the loopback address, and its client.

Each rank is a "node" of its own, so that NCCL lets them share the GPU.
"""

import contextlib
import http.client
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.integrations.sglang_server import plugin
from tests.integrations.vllm_server.server import TOP_TOKENS, Failed

PORTS = 40
"""How many ports a server may take, from its own on."""

_FLAGS = """
    --host 127.0.0.1 --skip-tokenizer-init --skip-server-warmup --context-length 512 --max-total-tokens 4096
    --max-running-requests 32 --disable-radix-cache --mem-fraction-static 0.8 --disable-custom-all-reduce
    --attention-backend triton --sampling-backend pytorch --grammar-backend none --decode-log-interval 4
    --cuda-graph-bs-decode 2 16 --cuda-graph-backend-prefill disabled
"""
_ENVIRONMENT = {
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_CUMEM_ENABLE": "0",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
    "SGLANG_AUTO_NUMA_BIND": "0",
    "SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "1024",
    # With these dumps, a failed server takes another minute to exit.
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


class Server:
    def __init__(self, name, case, folder, python_path, port, timeout_s):
        """`folder` holds the model. `timeout_s` is ep_comm's."""
        self.case, self.timeout_s = case, timeout_s
        self.logs = [folder / f"{name}{rank}.log" for rank in range(case.ranks)]
        self.stage_logs = self.logs[:: case.ranks_per_stage]
        """Of each pipeline stage's rank 0."""
        self.stall_file = folder / f"{name}.stall"
        """Once this exists, the last rank soon stalls."""
        self._folder, self._python_path, self._port, self._processes = folder, python_path, port, []

    def __enter__(self):
        for rank, path in enumerate(self.logs):
            command = [sys.executable, "-m", "sglang.launch_server", *self._arguments(rank)]
            with path.open("w") as log:
                # In the checkout, `-m` would put its source in front of an installed ep_comm.
                options = {"cwd": self._folder, "env": self._environment(rank), "stdout": log, "stderr": log}
                self._processes.append(subprocess.Popen(command, start_new_session=True, **options))
        return self

    def __exit__(self, *_):
        self.kill()
        for process in self._processes:
            process.wait()

    def kill(self):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _arguments(self, rank):
        ranks, port = self.case.ranks, self._port
        flags = f"{_FLAGS} {self.case.flags} --port {port + rank} --nccl-port {port + 5 + rank}"
        flags += f" --tp-size {self.case.ranks_per_stage} --pp-size {self.case.stages}"
        if ranks > 1:
            flags += f" --nnodes {ranks} --node-rank {rank} --dist-init-addr 127.0.0.1:{port + 10}"
        return ["--model-path", str(self._folder / "model"), *flags.split()]

    def _environment(self, rank):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("EP_COMM_")}
        own = {"PYTHONPATH": self._python_path, "NCCL_HOSTID": f"rank{rank}"}
        own["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(_other_models())
        if self.case.on_ep_comm:
            own |= {"EP_COMM_DEEP_EP": "1", "EP_COMM_TIMEOUT_S": str(self.timeout_s)}
        if rank == self.case.ranks - 1:
            own[plugin.FILE_VARIABLE] = str(self.stall_file)
        return inherited | _ENVIRONMENT | own

    def last_words(self):
        """Of each log, the end of the first traceback, since later ones follow from it, and the last lines."""
        words = []
        for log in self.logs:
            lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip(" ~^")]
            start = next((i for i, line in enumerate(lines) if "Traceback" in line), len(lines))
            end = next((i + 1 for i in range(start, len(lines)) if re.match(r"[\w.]+(: |$)", lines[i])), 0)
            chosen = {*range(max(start, end - 11), end), *range(len(lines))[-6:]}
            # Where a crash in native code happened.
            chosen |= {j for i, line in enumerate(lines) if "Current thread" in line for j in range(len(lines))[i:][:6]}
            words += [f"  {log}:", *(f"    {lines[i][:240]}" for i in sorted(chosen))]
        return "\n".join(words)

    def wait_until_up(self, seconds):
        deadline = time.monotonic() + seconds
        while not self._answers("/model_info"):
            if any(process.poll() is not None for process in self._processes):
                raise Failed("the server exited while starting")
            if time.monotonic() > deadline:
                raise Failed(f"the server did not start within {seconds:g} s")
            time.sleep(0.25)

    def is_healthy(self):
        return self._answers("/health")

    def complete(self, prompts, tokens, replica):
        """For each prompt, its greedy tokens, and at each of them the likeliest tokens' log-probabilities."""
        with self._generate(prompts, tokens, replica, return_logprob=True, top_logprobs_num=TOP_TOKENS) as response:
            if response.status != 200:
                raise Failed(f"HTTP {response.status}: {response.read().decode()}")
            replies = [reply["meta_info"] for reply in json.load(response)]
        return [
            {
                "tokens": [entry[1] for entry in reply["output_token_logprobs"]],
                "top": [{entry[1]: entry[0] for entry in top} for top in reply["output_top_logprobs"]],
            }
            for reply in replies
        ]

    def stream(self, prompt, tokens, replica):
        """The tokens that arrive, and the error that ends them, or None."""
        received = []
        with (
            contextlib.suppress(ConnectionError, http.client.IncompleteRead),
            self._generate(prompt, tokens, replica, stream=True) as response,
        ):
            if response.status != 200:
                return received, f"HTTP {response.status}"
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        return received, f"error {event['error']}"
                    # Each event has all tokens so far.
                    received = event["output_ids"]
                    if reason := event["meta_info"]["finish_reason"]:
                        return received, None if reason["type"] == "length" else f"error {reason}"
        return received, "a broken stream"

    def _generate(self, input_ids, tokens, replica, **options):
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        if self.case.has_dp_attention:
            options["routed_dp_rank"] = replica
        body = json.dumps({"input_ids": input_ids, "sampling_params": sampling, **options})
        return self._request("POST", "/generate", body, {"Content-Type": "application/json"})

    def _answers(self, path):
        with contextlib.suppress(ConnectionError), self._request("GET", path) as response:
            return response.status == 200
        return False

    @contextlib.contextmanager
    def _request(self, *request):
        link = http.client.HTTPConnection("127.0.0.1", self._port, timeout=self.timeout_s + 60)
        with contextlib.closing(link):
            link.request(*request)
            yield link.getresponse()


def _other_models():
    """SGLang would import hundreds, in several processes of each server."""
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    return [path.stem for path in models.glob("*.py") if path.stem != "qwen3_moe"]
