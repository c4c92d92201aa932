"""Every rank can make every rank's tokens, so expectations need no communication."""

import torch
import torch.distributed as dist

from ep_comm.integrations import deep_ep

RANKS, EXPERTS, TOP_K, HIDDEN, CAPACITY = 2, 4, 3, 512, 8
LOCAL = EXPERTS // RANKS


def here():
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def new_buffer():
    return deep_ep.Buffer(dist.group.WORLD, 1 << 30, 0, low_latency_mode=True, explicitly_destroy=True)


def tokens_of(rank, count, seed=0):
    """x, ids and weights. The second token is padding, and the third has one pick fewer."""
    with torch.device("cpu"):
        generator = torch.Generator().manual_seed(10 * seed + rank)
        x = torch.randn(count, HIDDEN, generator=generator, dtype=torch.float32).bfloat16()
        weights, ids = torch.rand(count, EXPERTS, generator=generator, dtype=torch.float32).topk(TOP_K)
    ids[1:2], ids[2:3, 1] = -1, -1
    return x.to(here()), ids.to(here()), weights.to(here())


def all_tokens(counts, seed=0):
    """The ranks' x, ids and weights, each joined in rank order."""
    each = [tokens_of(rank, count, seed) for rank, count in enumerate(counts)]
    return [torch.cat(parts) for parts in zip(*each, strict=True)]


def layer_output(x, ids, weights):
    """Expert e multiplies by e + 1."""
    return x.float() * ((ids + 1) * weights).sum(1, keepdim=True)


def in_form(x, form):
    """Each row's scales follow from its own values, and are column-major as SGLang's are."""
    if form == "bf16":
        return x
    exponents = (x[:, :4] > 0).int() + torch.arange(124, 128, dtype=torch.int32, device=x.device)
    scales = exponents.to(torch.uint8).view(-1).view(torch.int32)[:, None] if form == "packed" else exponents / 100
    return x.to(torch.float8_e4m3fn), (scales if form == "packed" else scales.float()).T.contiguous().T


def real(rows):
    if not isinstance(rows, tuple):
        return rows.float()
    values, scales = rows
    if scales.dtype == torch.int32:
        exponents = torch.stack([scales >> shift & 255 for shift in (0, 8, 16, 24)], dim=-1).flatten(-2)
        scales = torch.exp2(exponents.float() - 127)
    return values.float() * scales.repeat_interleave(128, -1)


def masked_experts(rows, counts):
    """Unweighted, and NaN past the counts."""
    rows = real(rows)
    factors = torch.arange(LOCAL, device=rows.device) + dist.get_rank() * LOCAL + 1
    live = torch.arange(rows.shape[1], device=rows.device) < counts[:, None]
    return torch.where(live[..., None], rows * factors[:, None, None], torch.nan).bfloat16()


def weighted_experts(rows, local_ids, weights):
    return layer_output(real(rows), local_ids + dist.get_rank() * LOCAL, weights).bfloat16()


def dispatch(buffer, x, ids, weights, **options):
    per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    return buffer.dispatch(x, None, per_rank, per_host, in_rank, per_expert, ids, weights, **options)


def assert_near(got, wanted):
    """Three roundings to bf16: the experts' output, a rank's sum and the total."""
    assert got.dtype == torch.bfloat16
    torch.testing.assert_close(got.float(), wanted, rtol=3 * 2**-8, atol=0)
