"""What a server should answer, from transformers on the CPU."""

import functools

import torch
from torch.nn import functional

from tests.integrations.vllm_server.server import TOP_TOKENS


def in_fp8(x, group):
    """Rounds to fp8 with a scale for each `group` of a row. 0 is the whole row, and None rounds nothing."""
    if group is None or not len(x):
        return x
    pieces = x.float().split(group or x.shape[1], dim=1)
    scales = [piece.abs().amax(dim=1, keepdim=True).clamp(min=1e-10) / 448 for piece in pieces]
    rounded = [
        (piece / scale).to(torch.float8_e4m3fn).float() * scale for piece, scale in zip(pieces, scales, strict=True)
    ]
    return torch.cat(rounded, dim=1).to(x.dtype)


class Reference:
    """Follows a server's tokens, so that its answers never part from the server's and every token counts."""

    def __init__(self, model, folder):
        self._model, self._folder = model, model.save_unquantized(folder)

    def follow(self, prompts, answers):
        """The log-probabilities in fp32; in the server's precision; and in fp32 with an expert lost in each layer.

        They cover the prompts too. The largest errors come from rare ties in a router, which takes many tokens to see.
        """
        follow = functools.partial(_follow, prompts=prompts, answers=answers)
        exact, rounded = self._load(torch.float32), self._load(torch.bfloat16)
        if self._model.rounds_rows is not None:
            for name, experts in rounded.named_modules():
                if name.endswith(".experts"):
                    experts.forward = functools.partial(_fp8_experts, experts, self._model.rounds_rows)
        expected = follow(exact)
        for name, weight in exact.named_parameters():
            if name.endswith("experts.down_proj"):
                weight.data[0] = 0
        return expected, follow(rounded), follow(exact)

    def _load(self, dtype):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(
            self._folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )


def _fp8_experts(experts, group, x, ids, shares):
    x, total = in_fp8(x, group), torch.zeros(x.shape)
    for expert in ids.unique().tolist():
        rows, picks = (ids == expert).nonzero(as_tuple=True)
        gate, up = functional.linear(x[rows], experts.gate_up_proj[expert]).chunk(2, dim=1)
        y = functional.linear(in_fp8(functional.silu(gate) * up, 128), experts.down_proj[expert])
        total[rows] += shares[rows, picks, None] * y
    return total.to(x.dtype)


@torch.inference_mode()
def _follow(model, prompts, answers):
    followed = []
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = prompt + [int(token.removeprefix("token_id:")) for token in answer["tokens"]]
        values, ids = model(torch.tensor([tokens[:-1]])).logits[0].float().log_softmax(dim=1).topk(TOP_TOKENS)
        top = [dict(zip(_names(row), own, strict=True)) for row, own in zip(ids.tolist(), values.tolist(), strict=True)]
        followed.append({"tokens": _names(tokens[1:]), "top": top})
    return followed


def _names(tokens):
    return [f"token_id:{token}" for token in tokens]
