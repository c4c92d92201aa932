"""One vLLM engine with one MoE backend, in a process of its own. It reads a `Job` and writes its result beside it.

It waits for a line on stdin before each stage, and writes `ASKS` to stdout after it. All else goes to stderr.
"""

import dataclasses
import importlib
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.end_to_end.models import ROUTINGS, Model, RandomCheckpoint, set_routing

OURS, ASKS = "ep_comm", b"?"
_LEFT_OUT_STEPS = 6
"""At each end of a decoding, where requests come and go."""
_DECODE_PROMPT, _CHECKED_REQUESTS, _CHECKED_STEPS, _CACHE_BLOCK = 8, 16, 8, 16


@dataclasses.dataclass(frozen=True)
class Sizes:
    requests: tuple[int, ...] = (1, 16, 64, 256)
    prefills: tuple[tuple[int, int], ...] = ((1, 1024), (4, 2048))
    """Requests, and the tokens of each. They make one step."""
    steps: int = 16
    rounds: int = 3
    engine: dict[str, Any] = dataclasses.field(default_factory=dict)
    """More arguments of vLLM's `LLM`."""

    @property
    def decoded_length(self) -> int:
        return _DECODE_PROMPT + 2 * _LEFT_OUT_STEPS + self.rounds * self.steps


@dataclasses.dataclass(frozen=True)
class Job:
    model: Model
    backend: str
    sizes: Sizes
    only_start: bool = False

    @property
    def cache_bytes(self) -> int:
        """A KV cache that holds the largest case whole, with a quarter to spare. With less, vLLM would preempt."""
        sizes, (_, heads, head_size) = self.sizes, self.model.heads
        cases = (max(_CHECKED_REQUESTS, *sizes.requests), sizes.decoded_length), *sizes.prefills
        tokens = max(count * (length + _CACHE_BLOCK) for count, length in cases)
        token_bytes = 4 * self.model.layers * heads * head_size
        return max(1 << 28, tokens * token_bytes * 5 // 4)

    def as_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Job":
        fields = json.loads(text)
        return cls(**fields | {"model": Model(**fields["model"]), "sizes": Sizes(**fields["sizes"])})


def start(job: Job, folder: Path) -> Any:
    from vllm import LLM
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    from ep_comm.integrations.vllm import register

    @register_model_loader("random")
    class RandomLoader(DummyModelLoader):
        """Through the model's own loader, so that backends which pad in different ways hold the same weights."""

        def load_weights(self, model: Any, *_: Any, **__: Any) -> None:
            with torch.no_grad():
                model.load_weights(iter(RandomCheckpoint(job.model, next(model.parameters()).device)))

    register()  # A checkout that isn't installed has no entry point.
    sizes = job.sizes
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(job.model.config()))
    longest = max(sizes.decoded_length, *(length + 1 for _, length in sizes.prefills))
    most_requests = max(_CHECKED_REQUESTS, *sizes.requests)
    settings = {
        "max_model_len": longest,
        "max_num_seqs": most_requests,
        "max_num_batched_tokens": max(
            longest, _DECODE_PROMPT * most_requests, *(n * length for n, length in sizes.prefills)
        ),
        "kv_cache_memory_bytes": job.cache_bytes,
        "gpu_memory_utilization": 0.01,  # With the cache's size given, this is only a check of the free memory.
        "enable_prefix_caching": False,
        "compilation_config": {"cudagraph_capture_sizes": list(sizes.requests)},
    }
    return LLM(
        str(folder), moe_backend=job.backend, load_format="random", skip_tokenizer_init=True, **settings | sizes.engine
    )


class Requests:
    """The same prompts, in the same order, for every backend."""

    def __init__(self, llm: Any, model: Model) -> None:
        self._llm, self._vocabulary, self._generator = llm, model.vocabulary, torch.Generator().manual_seed(0)

    def _prompts(self, count: int, length: int) -> list[dict[str, list[int]]]:
        tokens = torch.randint(self._vocabulary, (count, length), generator=self._generator)
        return [{"prompt_token_ids": ids} for ids in tokens.tolist()]

    def _generate(self, prompts: list[dict[str, list[int]]], each: list[dict[str, Any]]) -> list[Any]:
        from vllm import SamplingParams

        settings = [SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **own) for own in each]
        return self._llm.generate(prompts, settings, use_tqdm=False)

    def seconds(self, count: int, length: int, new_tokens: int) -> float:
        prompts, began = self._prompts(count, length), time.perf_counter()
        self._generate(prompts, [{"max_tokens": new_tokens}] * count)
        return time.perf_counter() - began

    def step_seconds(self, count: int, sizes: Sizes) -> list[float]:
        """For each round of one long decoding, the mean time from one of the engine's steps to the next."""
        engine, ends = self._llm.llm_engine, []
        step = engine.step

        def timed() -> Any:
            outputs = step()
            ends.append(time.perf_counter())
            return outputs

        with mock.patch.object(engine, "step", timed):
            self.seconds(count, _DECODE_PROMPT, 2 * _LEFT_OUT_STEPS + sizes.rounds * sizes.steps)
        if not 0 <= len(ends) - 2 * _LEFT_OUT_STEPS - sizes.rounds * sizes.steps <= _LEFT_OUT_STEPS:
            raise RuntimeError(f"the engine took {len(ends)} steps, so they weren't one for each token")
        marks = ends[_LEFT_OUT_STEPS :: sizes.steps][: sizes.rounds + 1]
        return [(later - earlier) / sizes.steps for earlier, later in itertools.pairwise(marks)]

    def warm_up(self, sizes: Sizes) -> None:
        for count in sizes.requests:
            self.seconds(count, _DECODE_PROMPT, 4)
        for count, length in sizes.prefills:
            self.seconds(count, length, 1)

    def log_probabilities(self, prefill_length: int) -> dict[str, list[float]]:
        """Of fixed tokens. In decoding, each request is allowed one token only, so that no two backends part."""
        (prompt,) = self._prompts(1, prefill_length)
        (output,) = self._generate([prompt], [{"max_tokens": 1, "prompt_logprobs": 0}])
        read = zip(output.prompt_logprobs[1:], prompt["prompt_token_ids"][1:], strict=True)
        prompts = self._prompts(_CHECKED_REQUESTS, _DECODE_PROMPT)
        forced = [own["prompt_token_ids"][0] for own in prompts]
        each = [{"max_tokens": _CHECKED_STEPS, "logprobs": 0, "allowed_token_ids": [token]} for token in forced]
        decoded = zip(self._generate(prompts, each), forced, strict=True)
        return {
            "prefill": [step[token].logprob for step, token in read],
            "decode": [step[token].logprob for output, token in decoded for step in output.outputs[0].logprobs[1:]],
        }


def measure(llm: Any, job: Job, routing: str) -> dict[str, Any]:
    sizes, requests = job.sizes, Requests(llm, job.model)
    (busiest,) = llm.apply_model(lambda loaded: set_routing(loaded, job.model, routing))
    answers = requests.log_probabilities(sizes.prefills[0][1])

    seconds = {f"decode, {count}": requests.step_seconds(count, sizes) for count in sizes.requests}
    for count, length in sizes.prefills:
        seconds[f"prefill, {count * length:,}"] = [requests.seconds(count, length, 1) for _ in range(2 * sizes.rounds)]
    times = {case: 1000 * statistics.median(own) for case, own in seconds.items()}
    return {"ms": times, "rounds_s": seconds, "busiest": busiest, "answers": answers}


def run(job: Job, folder: Path, await_turn: Callable[[], None]) -> dict[str, Any]:
    import vllm
    from vllm.model_inspection import collect_layer_backends

    for module in ("vllm.entrypoints.llm", "vllm.v1.engine.core", "vllm.v1.worker.gpu_worker"):
        importlib.import_module(module)
    await_turn()
    began = time.perf_counter()
    llm = start(job, folder)
    result: dict[str, Any] = {"start_s": time.perf_counter() - began}
    (layers,) = llm.apply_model(collect_layer_backends)
    kernels = sorted({layer.backend for layer in layers if layer.kind == "moe"})
    if not kernels or (kernels == ["EpComm"]) != (job.backend == OURS):
        raise RuntimeError(f"--moe-backend {job.backend} ran {kernels}")
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    result |= {"kernel": ", ".join(kernels), "machine": f"{gpu}, vLLM {vllm.__version__}, torch {torch.__version__}"}
    if job.only_start:
        return result
    requests = Requests(llm, job.model)
    requests.log_probabilities(job.sizes.prefills[0][1])
    requests.warm_up(job.sizes)
    await_turn()
    return result | {"routings": {name: measure(llm, job, name) for name in ROUTINGS}}


def main() -> None:
    path, asks = Path(sys.argv[1]), os.dup(1)
    os.dup2(2, 1)

    def await_turn() -> None:
        os.write(asks, ASKS)
        if not sys.stdin.readline():
            sys.exit("the benchmark has ended")

    sys.stdin.readline()
    job = Job.from_json(path.read_text())
    result = run(job, path.parent.with_name(job.backend) / "model", await_turn)
    path.with_name("result.json").write_text(json.dumps(result))
    await_turn()


if __name__ == "__main__":
    main()
