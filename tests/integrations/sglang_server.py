"""Real SGLang on one GPU, with and without ep_comm: `python -m tests.integrations.sglang_server [FOLDER]`.

Each rank is a "node" of its own, so that NCCL lets the two share the GPU.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.integrations.vllm_server import answers
from tests.integrations.vllm_server.answers import Distance
from tests.integrations.vllm_server.cases import WIDE_FP8
from tests.integrations.vllm_server.server import ENVIRONMENT, ROOT, TOP_TOKENS, Failed, declare_plugins

_FLAGS = """
    --host 127.0.0.1 --skip-tokenizer-init --skip-server-warmup --context-length 512 --max-total-tokens 4096
    --max-running-requests 16 --disable-radix-cache --mem-fraction-static 0.8 --disable-custom-all-reduce
    --attention-backend triton --sampling-backend pytorch --grammar-backend none --decode-log-interval 4
    --cuda-graph-bs-decode 2 16 --cuda-graph-backend-prefill disabled
"""
_SETTINGS = {"SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0", "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}
SERVERS = {
    "stock": (2, "--ep-size 2 --moe-runner-backend triton", {}),
    "yardstick": (1, "--moe-runner-backend triton --cuda-graph-backend-decode disabled", {}),
    "ep_comm": (2, "--moe-a2a-backend deepep --deepep-mode auto", {"EP_COMM_DEEP_EP": "1"}),
}
"""Ranks, flags and environment. The yardstick is as right as the stock server, but rounds in other places."""
PROOF = ("serves DeepEP's normal mode", "serves DeepEP's low-latency mode", "cuda graph: True", "checks each batch")


class Server:
    def __init__(self, port):
        self._open, self._url = (
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open,
            f"http://127.0.0.1:{port}",
        )

    def is_up(self):
        with contextlib.suppress(OSError), self._open(f"{self._url}/model_info", timeout=5):
            return True
        return False

    def complete(self, prompts, tokens, replica):
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body = {
            "input_ids": prompts,
            "sampling_params": sampling,
            "return_logprob": True,
            "top_logprobs_num": TOP_TOKENS,
        }
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/generate", json.dumps(body).encode(), headers)
        with self._open(request, timeout=300) as response:
            replies = [reply["meta_info"] for reply in json.load(response)]
        return [
            {
                "tokens": [entry[1] for entry in reply["output_token_logprobs"]],
                "top": [{entry[1]: entry[0] for entry in top} for top in reply["output_top_logprobs"]],
            }
            for reply in replies
        ]


def ask(folder, name, port):
    (ranks, flags, settings), server, processes = SERVERS[name], Server(port), []
    paths = os.pathsep.join(filter(None, map(str, (folder, ROOT, ROOT / "kernels", os.environ.get("PYTHONPATH", "")))))
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("EP_COMM_")}
    try:
        for rank in range(ranks):
            command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(folder / "model")]
            command += f"{_FLAGS} {flags} --port {port + rank} --tp-size {ranks}".split()
            if ranks > 1:
                command += f"--nnodes {ranks} --node-rank {rank} --dist-init-addr 127.0.0.1:{port + 10}".split()
            own = {"PYTHONPATH": paths, "NCCL_HOSTID": f"rank{rank}"}
            with (folder / f"{name}{rank}.log").open("w") as log:
                environment = inherited | ENVIRONMENT | _SETTINGS | settings | own
                processes.append(
                    subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
                )
        deadline = time.monotonic() + 600
        while not server.is_up():
            if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
                raise Failed(f"{name} did not start; see {folder}/{name}0.log")
            time.sleep(1)
        return answers.ask_one_by_one(server) + answers.ask_at_once(server)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main():
    folder = Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="sglang-server-check-")).absolute()
    WIDE_FP8.save(folder / "model")
    declare_plugins(folder)
    with ThreadPoolExecutor() as pool:
        stock, yardstick, ours = pool.map(ask, [folder] * len(SERVERS), SERVERS, range(8200, 8400, 40))
    bound, distance = Distance.between(stock, yardstick), Distance.between(stock, ours)
    print(f"yardstick, stock against stock on one rank: {bound}\nstock against ep_comm: {distance}")
    if missing := [line for line in PROOF if line not in (folder / "ep_comm0.log").read_text()]:
        raise Failed(f"not the path that the check names: the log lacks {missing}")
    if not distance.is_within(bound):
        raise Failed(f"further from stock SGLang than {answers.ALLOWANCE:g} times the yardstick")
    print("PASSED")


if __name__ == "__main__":
    main()
