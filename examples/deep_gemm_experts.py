"""Block-fp8 experts on DeepGEMM, whose GEMMs read ep_comm's batches as they arrive. Checked against fp32.

    torchrun --nproc-per-node 2 examples/deep_gemm_experts.py

It needs a Hopper GPU, and DeepGEMM: its own package, or the copy inside vLLM.
"""

import importlib.util

import torch
import torch.nn.functional as F

import ep_comm

if importlib.util.find_spec("deep_gemm"):
    import deep_gemm
else:
    from vllm.third_party import deep_gemm

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, BLOCK = 7168, 2048, 16, 8, 128
DECODE_TOKENS, PREFILL_TOKENS = 16, 512
FORMAT = "fp8_block_column_major"

Fp8 = tuple[torch.Tensor, torch.Tensor]
"""Values and scales, as DeepGEMM takes them."""
Tokens = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""x, topk_ids and topk_weights."""


def swiglu(gate_up: torch.Tensor) -> Fp8:
    gate, up = gate_up.flatten(0, -2).float().chunk(2, dim=1)
    rows = ep_comm.quantize(F.silu(gate) * up, "fp8_block")
    return rows.values.unflatten(0, gate_up.shape[:-1]), rows.scales.unflatten(0, gate_up.shape[:-1])


def as_they_arrived(batch: ep_comm.Batch) -> Fp8:
    """DeepGEMM would quietly transpose scales that it can't read in place. This shows that it has no need to."""
    values, scales = batch.activations.values, batch.activations.scales
    assert not scales.numel() or deep_gemm.get_mn_major_tma_aligned_tensor(scales).data_ptr() == scales.data_ptr()
    return values, scales


def prefill(comm: ep_comm.Communicator, tokens: Tokens, gate_up_weights: Fp8, down_weights: Fp8) -> torch.Tensor:
    """Rows sorted by expert, and only as many as arrive. That costs one host sync."""
    alignment = deep_gemm.get_mk_alignment_for_contiguous_layout()
    batch = comm.prepare(*tokens, FORMAT, layout="sorted", alignment=alignment, exact=True)
    slots, output = batch.local_ids.view(-1), batch.expert_output
    gate_up = output.new_empty((len(slots), 2 * INTERMEDIATE))
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(as_they_arrived(batch), gate_up_weights, gate_up, slots)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(swiglu(gate_up), down_weights, output, slots)
    return comm.finalize(output, batch, weighted=False)


def decode(comm: ep_comm.Communicator, tokens: Tokens, gate_up_weights: Fp8, down_weights: Fp8) -> torch.Tensor:
    """Room for every token at every expert. The counts stay on the device, so a CUDA graph can hold this."""
    # DeepGEMM writes whole tiles of up to 128 rows. In shorter slots they would spill into the next slot.
    batch = comm.prepare(*tokens, FORMAT, layout="masked", max_tokens=DECODE_TOKENS)
    output, expected = batch.expert_output, max(1, comm.size * DECODE_TOKENS * TOP_K // EXPERTS)
    gate_up = output.new_empty((*output.shape[:2], 2 * INTERMEDIATE))
    deep_gemm.m_grouped_fp8_gemm_nt_masked(as_they_arrived(batch), gate_up_weights, gate_up, batch.counts, expected)
    deep_gemm.m_grouped_fp8_gemm_nt_masked(swiglu(gate_up), down_weights, output, batch.counts, expected)
    return comm.finalize(output, batch, weighted=False)


def random_weights(outputs: int, inputs: int, device: torch.device) -> Fp8:
    values = (torch.randn(EXPERTS, outputs, inputs, device=device) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, (torch.rand(EXPERTS, outputs // BLOCK, inputs // BLOCK, device=device) + 0.5) / (100 * inputs**0.5)


def random_tokens(count: int, device: torch.device) -> Tokens:
    weights, ids = torch.rand(count, EXPERTS, device=device).topk(TOP_K)
    return torch.randn(count, HIDDEN, device=device).bfloat16(), ids, weights


def in_fp32(tokens: Tokens, gate_up_weights: Fp8, down_weights: Fp8, round_to_fp8: bool) -> torch.Tensor:
    """The layer on this rank alone, optionally with activations rounded where the fp8 layer rounds them."""

    def multiply(rows: torch.Tensor, matrices: Fp8, expert: int) -> torch.Tensor:
        scales = matrices[1][expert].repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        if round_to_fp8:
            blocks = rows.unflatten(1, (-1, BLOCK))
            steps = blocks.abs().amax(2, keepdim=True) / 448
            rows = ((blocks / steps).to(torch.float8_e4m3fn).float() * steps).flatten(1)
        return rows @ (matrices[0][expert].float() * scales).T

    x, ids, weights = tokens
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(EXPERTS):
        gate, up = multiply(x.float(), gate_up_weights, expert).chunk(2, dim=1)
        y += multiply(F.silu(gate) * up, down_weights, expert) * (weights * (ids == expert)).sum(1, keepdim=True)
    return y


def main() -> None:
    ep_comm.init()
    with ep_comm.connect(ep_comm.Config(HIDDEN, EXPERTS, TOP_K, PREFILL_TOKENS)) as comm:
        torch.manual_seed(0)
        model = random_weights(2 * INTERMEDIATE, HIDDEN, comm.device), random_weights(HIDDEN, INTERMEDIATE, comm.device)
        first, last = comm.local_experts[0], comm.local_experts[-1] + 1
        local = [(values[first:last], scales[first:last]) for values, scales in model]
        torch.manual_seed(1 + comm.rank)

        def check(name: str, y: torch.Tensor, tokens: Tokens) -> None:
            comm.check()
            references = in_fp32(tokens, *model, round_to_fp8=False), in_fp32(tokens, *model, round_to_fp8=True)
            plain, rounded = (float((y - reference).norm() / reference.norm()) for reference in references)
            print(f"rank {comm.rank} {name}: {plain:.2%} from fp32, {rounded:.2%} with its activations rounded to fp8")
            assert plain < 0.06 and rounded < 0.02

        tokens = random_tokens(PREFILL_TOKENS - 100 * (comm.rank % 2), comm.device)
        check("prefill", prefill(comm, tokens, *local), tokens)
        tokens = random_tokens(DECODE_TOKENS - 3 * (comm.rank % 2), comm.device)
        check("decode", decode(comm, tokens, *local), tokens)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = decode(comm, tokens, *local)
        for old, new in zip(tokens, random_tokens(len(y), comm.device), strict=True):
            old.copy_(new)
        graph.replay()
        check("decode in a graph", y, tokens)


if __name__ == "__main__":
    main()
