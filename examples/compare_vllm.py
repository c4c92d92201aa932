"""Checks that two vLLM servers give the same greedy text, for concurrent requests of different lengths.

    python examples/compare_vllm.py record http://127.0.0.1:8000 single.json     # against a single rank
    python examples/compare_vllm.py record http://127.0.0.1:8000 ep_comm.json    # against the server under test
    python examples/compare_vllm.py compare single.json ep_comm.json

Sums round differently once experts are spread over ranks, so the texts may part where two tokens nearly tie.
"""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import typer

REQUESTS = {
    "The capital of France is": 8,
    "def fibonacci(n):": 16,
    "Water boils at": 4,
    "A train leaves at nine in the morning and travels for three hours without a stop, so it arrives at": 12,
    "Translate into German: 'The weather is fine today, and we are going for a walk in the park.'\nGerman:": 14,
    "1, 2, 3,": 10,
}

app = typer.Typer(add_completion=False)


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as response:
        return json.load(response)


@app.command()
def record(server: str, path: Path) -> None:
    """Send all requests at once, and save the tokens with their log-probabilities."""
    if path.exists():
        raise typer.BadParameter(f"{path} exists")
    model = call(f"{server}/v1/models")["data"][0]["id"]

    def complete(prompt: str) -> Any:
        body = {"model": model, "prompt": prompt, "max_tokens": REQUESTS[prompt], "temperature": 0, "logprobs": 5}
        return call(f"{server}/v1/completions", body)["choices"][0]["logprobs"]

    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        path.write_text(json.dumps(dict(zip(REQUESTS, pool.map(complete, REQUESTS), strict=True))))


def lead(answer: dict[str, Any], position: int, rival: str) -> float:
    """How far the chosen token's log-probability is ahead of `rival`'s."""
    return answer["token_logprobs"][position] - answer["top_logprobs"][position].get(rival, float("-inf"))


@app.command()
def compare(reference: Path, candidate: Path, tie: float = 0.25) -> None:
    """Exit with 1 if the texts part where either server prefers its token by more than `tie` nats."""
    candidates, failed = json.loads(candidate.read_text()), False
    for prompt, first in json.loads(reference.read_text()).items():
        second = candidates[prompt]
        pairs = list(zip(first["tokens"], second["tokens"], strict=False))
        same = next((position for position, (a, b) in enumerate(pairs) if a != b), len(pairs))
        drift = max((abs(first["token_logprobs"][i] - second["token_logprobs"][i]) for i in range(same)), default=0)
        verdict = f"{same} of {len(first['tokens'])} tokens equal, log-probabilities within {drift:.3f}"
        if same < len(pairs):
            a, b = pairs[same]
            leads = lead(first, same, b), lead(second, same, a)
            verdict += f"; then {a!r} leads by {leads[0]:.3f}, against {b!r} by {leads[1]:.3f}"
            failed |= max(leads) > tie
        else:
            failed |= len(first["tokens"]) != len(second["tokens"])
        print(f"{prompt[:30]!r}: {verdict}")
    raise typer.Exit(int(failed))


if __name__ == "__main__":
    app()
