"""What torchrun starts: an offline `LLM`, with vLLM's engine flags. Replica 0 answers twice, and replica 1 idles."""

import os
from pathlib import Path

from tests.integrations.vllm_server import answers, plugin
from tests.integrations.vllm_server.trials import STREAMED_TOKENS


def stream(engine, name, serves):
    """`LLM.generate`'s loop. That call would drop the tokens that came before an error, and with them any wrong one."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    if serves:
        greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        sampling = SamplingParams(max_tokens=STREAMED_TOKENS, output_kind=RequestOutputKind.DELTA, **greedy)
        engine.add_request(name, {"prompt_token_ids": answers.PROMPTS[1]}, sampling)
    while engine.has_unfinished_requests():
        for output in engine.step():
            yield from output.outputs[0].token_ids


def main():
    from vllm import LLM, EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args()
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(flags))
    folder, serves = Path(os.environ[plugin.FOLDER_VARIABLE]), os.environ["RANK"] == "0"
    (folder / "started").touch()

    def order(label, name, **arguments):
        """The replicas meet before each step, so both carry it out in the next."""
        if serves:
            plugin.write_json(folder / f"{label}.order", {"name": name, **arguments})

    order("before", "report")
    outcome = {"healthy": list(stream(llm.llm_engine, "healthy", serves)), "tokens": [], "error": None}
    order("after", "report")
    order("stall", "prepare_a_stall", replica=1, seconds=3600)
    try:
        for token in stream(llm.llm_engine, "stalled", serves):
            outcome["tokens"].append(token)
    except Exception as error:
        outcome["error"] = f"{type(error).__name__}: {error}"
        raise
    finally:
        if serves:
            plugin.write_json(folder / "outcome.json", outcome)


if __name__ == "__main__":
    main()
