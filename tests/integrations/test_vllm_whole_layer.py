"""`--moe-backend ep_comm` with vLLM's other features, and all that it refuses."""

import dataclasses
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import ep_comm
from ep_comm.integrations.vllm import register
from ep_comm.integrations.vllm._shared_experts import refuse_partial_shared_experts
from tests.integrations.test_vllm_guard import start_worker
from tests.integrations.test_vllm_whole_formats import BF16, EVERY_KIND, FP8_CORES, gpt_oss, small, whole
from tests.integrations.vllm_ranks import ENVIRONMENT, on_ranks
from tests.integrations.vllm_server.quantizers import FP8

pytestmark = pytest.mark.vllm


def routed(served):
    return served.block().experts.routed_experts


def reload(served, model):
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    with served.as_current():
        reload_weights(served.config, served.vllm, None, str(whole().saved(model, served.folder)), True)
    served.real = {name: tensor.float() for name, tensor in model.tensors()[1].items()}


@on_ranks(2)
def test_tokens_move_through_the_fused_step_beside_a_shared_expert(h, tmp_path):
    os.environ["EP_COMM_TRANSPORT"] = "one_sided"
    from ep_comm.experts.link import ExpertsLink

    model = dataclasses.replace(small("bf16", 64), hidden=128, shared=96)
    whole().use_triton_experts()
    served, lines = whole().Served(model, tmp_path, dp=2, ep=True), h.log_lines()
    # The guard watches every step, and must not bring back a launch.
    with mock.patch.object(ExpertsLink, "plan_rows", autospec=True, side_effect=ExpertsLink.plan_rows) as plan:
        assert served.error((5, 2)) < BF16
        # Prefills of nearly the same length share their plans.
        with mock.patch("ep_comm.integrations.vllm._whole.steps._MOST_EXACT_TOKENS", 16):
            assert served.error((2, 19)) < BF16
    assert [(len(batch.local_ids), also_sum) for (_, batch, also_sum), _ in plan.call_args_list] == [(40, False)]
    ours = (
        "ep_comm runs the MoE layers: bfloat16 weights on its triton experts, transport one_sided, 2 ranks, format none"
    )
    assert ours in lines(), lines()


@pytest.mark.slow
@pytest.mark.parametrize("transport", ep_comm.TRANSPORTS)
@on_ranks(2)
def test_any_number_of_tokens_on_every_transport(h, tmp_path, transport):
    """The capacity is 32."""
    os.environ["EP_COMM_TRANSPORT"] = transport
    served = whole().Served(small("fp8_block"), tmp_path, dp=2, ep=True)
    for counts in ((1, 32), (70, 3), (33, 64)):
        assert served.error(counts) < BF16, counts


@pytest.mark.slow
@pytest.mark.parametrize("invariant", "01")
@pytest.mark.parametrize("kind", ["bf16", "fp8_block", "awq"])
@on_ranks(2)
def test_no_step_loads_a_kernel_after_the_layer_has_connected(h, tmp_path, kind, invariant):
    from ep_kernels.runtime import launch

    os.environ.update(EP_COMM_TRANSPORT="one_sided", VLLM_BATCH_INVARIANT=invariant)
    whole().use_triton_experts()
    served = whole().Served(small(kind, 128), tmp_path, dp=2, ep=True, max_num_batched_tokens=600)
    routed(served).quant_method.steps.connect()
    before = set(launch._loaded)
    for counts in ((1, 1), (2, 1), (16, 3), (100, 1), (1, 600)):
        assert served.error(counts, fp8_cores=True) < (FP8_CORES if kind == "fp8_block" else BF16), counts
    assert before and set(launch._loaded) == before


@pytest.mark.slow
@on_ranks(4)
def test_data_and_tensor_parallelism_together(h, tmp_path):
    """With sequence parallelism, a replica's ranks split its tokens. Without it, each has them all."""
    for splits in (True, False):
        with mock.patch.object(h.config.ParallelConfig, "use_sequence_parallel_moe", splits):
            served = whole().Served(
                dataclasses.replace(small("bf16"), shared=64 * (not splits), seed=int(splits)),
                tmp_path,
                dp=2,
                tp=2,
                ep=True,
            )
        assert routed(served).moe_config.is_sequence_parallel == splits
        assert served.error((7, 2)) < BF16, splits
        refuse_partial_shared_experts(SimpleNamespace(get_model=lambda served=served: served.vllm), served.config)


@on_ranks(2)
def test_a_shared_expert_that_is_cut_among_ranks_with_different_tokens_does_not_start(h, tmp_path):
    with mock.patch.object(h.config.ParallelConfig, "use_sequence_parallel_moe", True):
        served = whole().Served(dataclasses.replace(small("bf16"), shared=64), tmp_path, tp=2, ep=True)
    wrapper, shared = start_worker(h, "times", tensor_parallel_size=2), served.block().shared_expert
    wrapper.worker.get_model = lambda: served.vllm
    with pytest.raises(ep_comm.ArgumentError, match=r"layers\.0\.mlp\.experts, since its outputs would be wrong"):
        wrapper.compile_or_warm_up_model()
    assert served.error() > 10 * BF16, "vLLM's model is right now, so this test needs another"
    # Other models gather the tokens for it, or give each rank all of it.
    for part, name, value in (shared, "shard_sequence_parallel", True), (shared.down_proj, "tp_size", 1):
        with mock.patch.object(part, name, value, create=True):
            assert wrapper.compile_or_warm_up_model() == "times"


@on_ranks(1)
def test_one_copy_is_held_and_reloaded_in_place(h, tmp_path):
    from ep_comm.integrations.vllm._whole import weights

    whole().use_triton_experts()
    model = dataclasses.replace(small("modelopt_nvfp4", 64), hidden=128)
    loaded, read = [], weights.read

    def noting(layer, scheme, stored):
        loaded.extend(StorageWeakRef(stored[name].untyped_storage()) for name in ("w13_weight", "w2_weight"))
        return read(layer, scheme, stored)

    weights.read = noting
    served = whole().Served(model, tmp_path, load_format="dummy")
    assert [storage.expired() for storage in loaded] == [True] * 2
    packed = routed(served).quant_method.steps.experts.tensors()

    def held():
        storages = (
            weight.untyped_storage() for name, weight in routed(served).named_parameters() if "input" not in name
        )
        return {storage.data_ptr(): storage.nbytes() for storage in storages if storage.nbytes()}

    first = held()
    assert first == {tensor.data_ptr(): tensor.nbytes for tensor in packed}

    served.config.load_config.load_format = "auto"
    for seed in (1, 2):
        reload(served, dataclasses.replace(model, seed=seed))
        assert served.error() < BF16, seed
    assert held() == first and [storage.expired() for storage in loaded] == [True] * 6
    with pytest.raises(ep_comm.ArgumentError, match="load_weights alone can't change them"):
        served.vllm.load_weights(model.tensors()[0].items())


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [{"tp": 2}, {"dp": 2, "ep": True}], ids=str)
@on_ranks(2)
def test_every_kind_reloads_after_a_dummy_start(h, tmp_path, parallel):
    errors = {}
    for model in (*EVERY_KIND, small("awq", 384), small("compressed_int4", 384)):
        served = whole().Served(model, tmp_path, load_format="dummy", **parallel)
        served.config.load_config.load_format = "auto"
        if model == gpt_oss("bf16"):
            with pytest.raises(ep_comm.ArgumentError, match="the reload left its old weights"):
                reload(served, model)
            continue
        reload(served, model)
        errors[model.name] = served.error()
    assert all(error < BF16 for error in errors.values()), errors


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp8_block", "awq"])
@on_ranks(2)
def test_eplb_moves_the_packed_experts(h, tmp_path, kind):
    from vllm.distributed.eplb import eplb_communicator, rebalance_execute
    from vllm.model_executor.layers.fused_moe.router import base_router
    from vllm.platforms import current_platform

    type(current_platform).supports_eplb = classmethod(lambda _: True)
    whole().use_triton_experts()
    settings = {"num_redundant_experts": 2, "use_async": False, "communicator": "torch_nccl"}
    served = whole().Served(small(kind), tmp_path, dp=2, ep=True, enable_eplb=True, eplb_config=settings)
    before, after = torch.tensor([[0, 1, 2, 3, 0, 1]]), torch.tensor([[3, 2, 0, 1, 2, 3]])
    slots_of = torch.tensor([[[0, 4], [1, 5], [2, -1], [3, -1]]])
    served.vllm.set_eplb_state(torch.zeros(1, 6), slots_of, torch.ones(1, 4))
    reload(served, dataclasses.replace(served.model, seed=1))
    router, weights = served.block().experts.router, served.vllm.expert_weights

    def error_with(table):
        """vLLM maps ids to slots only on a GPU. Here a pick goes to its expert's last slot."""
        slots = torch.tensor([(table[0] == expert).nonzero().max() for expert in range(4)], dtype=torch.int32)
        with (
            mock.patch.object(base_router.BaseRouter, "_validate_eplb_state"),
            mock.patch.object(router, "_apply_eplb_mapping", slots.__getitem__),
        ):
            return served.error(fp8_cores=True)

    assert error_with(before) < FP8_CORES and error_with(after) > 0.5
    group = h.distributed.get_ep_group()
    carrier = eplb_communicator.TorchDistNcclEplbCommunicator(ep_group=group.cpu_group)
    buffers = [torch.empty_like(weight) for weight in weights[0]]
    rebalance_execute.rearrange_expert_weights_inplace(before, after, weights, buffers, group.cpu_group, carrier)
    assert error_with(after) < FP8_CORES and error_with(before) > 0.5
    slots_of.copy_(torch.tensor([[2, -1], [3, -1], [1, 4], [0, 5]]))
    with pytest.raises(ep_comm.ArgumentError, match="EPLB has moved its experts"):
        reload(served, served.model)


def per_tensor_or_row(x, scale=None, use_per_token_if_dynamic=False):
    """vLLM has this one only as a GPU kernel."""
    scale = x.float().abs().amax(dim=1, keepdim=True) / 448 if use_per_token_if_dynamic else scale
    return (x.float() / scale).to(FP8), scale


def rounded_at_load(real, rows, columns, shards):
    """Gate and up share a tensor's scale, and blocks start at each shard's edge."""
    for name, weight in real.items():
        if ".experts." in name:
            both = [real[name.replace(a, b)] for a, b in (("up_", "gate_"), ("gate_", "up_"))]
            pieces = weight.chunk(shards if rows == 128 else 1, dim=int("down" in name))
            rounded = [piece.clone() for piece in pieces]
            for piece in rounded:
                for band in piece.split(rows or len(piece)):
                    for block in band.split(columns or band.shape[1], dim=1):
                        scale = (block if rows else torch.stack(both)).abs().max() / 448
                        block.copy_((block * (1 / scale) if rows == 128 else block / scale).to(FP8).float() * scale)
            weight = torch.cat(rounded, dim=int("down" in name))
        yield name, weight


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [{"tp": 2}, {"dp": 2, "ep": True}], ids=str)
@on_ranks(2)
def test_weights_that_vllm_rounds_to_fp8_while_it_loads(h, tmp_path, parallel):
    from vllm import _custom_ops
    from vllm.platforms import current_platform

    _custom_ops.scaled_fp8_quant = per_tensor_or_row
    type(current_platform).verify_quantization = classmethod(lambda *_: None)
    for name, block, twin in (
        ("fp8_per_block", (128, 128), "fp8_block"),
        ("fp8_per_channel", (1, 0), "compressed_fp8_channel"),
        ("fp8_per_tensor", (0, 0), "compressed_fp8_channel"),
    ):
        model = small("bf16", 384)
        served = whole().Served(model, tmp_path, quantization="online", quantization_config={"moe": name}, **parallel)
        served.model = dataclasses.replace(model, kind=twin)  # whose rows are rounded in the same way
        for turn in ("loaded", "reloaded"):
            served.real = dict(rounded_at_load(served.real, *block, parallel.get("tp", 1)))
            assert (error := served.error()) < BF16, (name, turn, error)
            reload(served, dataclasses.replace(model, seed=1))
        assert not routed(served).w13_weight.numel()
    with pytest.raises(ep_comm.ArgumentError, match="can't run .* doesn't read"):
        whole().Served(model, tmp_path, quantization="online", quantization_config={"moe": "mxfp8"}, **parallel)


@on_ranks(1)
def test_activations_are_those_of_vllm(h, tmp_path):
    from vllm.model_executor.layers import activation as theirs

    served, functional = whole().Served(small("bf16", 32), tmp_path), torch.nn.functional
    x, weights, ids = h.Shape(64, 4).tokens(9, seed=0)
    with whole().building(served) as build:
        ungated = {"ckpt_names": ("up_proj", "down_proj", None)}
        for options, function in (
            ({"activation": "gelu"}, theirs.GeluAndMul()),
            ({"activation": "gelu_tanh"}, theirs.GeluAndMul("tanh")),
            ({"swiglu_limit": 1.5}, theirs.SiluAndMulWithClamp(1.5)),
            ({"activation": "swigluoai"}, theirs.SwigluOAIAndMul()),
            ({"activation": "swiglustep", "swiglu_limit": 1.5}, theirs.SwigluStepAndMul(1.5)),
            (
                {"activation": "swigluoai_uninterleave", "swiglu_limit": 2.0, "swiglu_alpha": 1.3, "swiglu_beta": 1.0},
                theirs.SiluAndMulWithClamp(2.0, 1.3, 1.0),
            ),
            (
                {"activation": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0},
                theirs.SituAndMul(2.0, 3.0),
            ),
            ({"activation": "relu2_no_mul", **ungated}, lambda x: x.relu().square()),
            ({"activation": "silu_no_mul", **ungated}, functional.silu),
            ({"apply_router_weight_on_input": True}, theirs.SiluAndMul()),
        ):
            layer, function = build(**options).routed_experts, getattr(function, "forward_native", function)
            first, second = (weight.data.normal_(0, 0.3).float() for weight in (layer.w13_weight, layer.w2_weight))
            layer.quant_method.process_weights_after_loading(layer)
            before, after = (
                (weights, 1) if layer.apply_router_weight_on_input else (torch.ones(9, 2), weights[..., None])
            )
            hidden = function(torch.einsum("tkoh,th,tk->tko", first[ids], x.float(), before))
            expected = (torch.einsum("tkhi,tki->tkh", second[ids], hidden) * after).sum(dim=1)
            assert whole().distance(layer.forward_modular(x, weights, ids), expected) < BF16, options


@on_ranks(1)
def test_what_cannot_run_is_refused_while_the_model_is_built(h, tmp_path):
    from vllm.config import LoRAConfig
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig

    from tests.integrations.vllm_server import quantizers

    class Normed(RoutedExperts): ...

    def compressed(*arguments):
        return {"quant_config": CompressedTensorsConfig.from_config(quantizers.compressed(*arguments))}

    def integers(**weights):
        return compressed("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group"} | weights)

    int8 = {"type": "int", "num_bits": 8, "symmetric": True}
    served = whole().Served(small("bf16", 32), tmp_path)
    settings = served.config
    with whole().building(served) as build:
        for options, message in (
            ({"routed_experts_cls": Normed}, r"brings its own experts \(Normed"),
            ({"n_shared_experts": 1, "fuse_shared_experts": True}, "shared experts are fused"),
            ({"activation": "gelu", "swiglu_limit": 3.0}, "gelu has no swiglu_limit=3.0"),
            (integers(group_size=48), "must be powers of two"),
            (integers(group_size=64), "32 channels are no whole number of blocks"),
            (integers(group_size=32, num_bits=2), "have 2 bits"),
            (
                compressed(
                    "int-quantized", int8 | {"strategy": "channel"}, int8 | {"strategy": "token", "dynamic": True}
                ),
                "doesn't read the weights of CompressedTensorsW8A8Int8MoEMethod",
            ),
        ):
            with pytest.raises(ep_comm.ArgumentError, match=f"--moe-backend ep_comm can't run extra.*{message}"):
                build(**options)
        for owner, name, value, message in (
            (settings.parallel_config, "all2all_backend", "deepep_low_latency", "--all2all-backend deepep_low_latency"),
            (settings.parallel_config, "enable_dbo", True, "microbatching"),
            (settings.parallel_config, "enable_elastic_ep", True, "--enable-elastic-ep"),
            (settings.parallel_config, "enable_fault_tolerance", True, "--enable-fault-tol.*use EP_COMM_DEEP_EP=1"),
            (settings.offload_config.uva, "cpu_offload_gb", 1, "offloading"),
            (settings.kernel_config, "monokernel", True, "--monokernel"),
            (settings, "lora_config", LoRAConfig(), "no LoRA on the experts"),
        ):
            with mock.patch.object(owner, name, value), pytest.raises(ep_comm.ArgumentError, match=message):
                build()
    with mock.patch.dict(os.environ, VLLM_RELOAD_MODE="direct"), pytest.raises(RuntimeError, match="ep_comm is not"):
        whole().Served(small("bf16", 32), tmp_path)


@pytest.mark.slow
@on_ranks(2)
def test_what_two_ranks_cannot_run(h, tmp_path):
    with pytest.raises(ep_comm.ArgumentError, match="needs --enable-expert-parallel"):
        whole().Served(small("bf16"), tmp_path, dp=2)
    with pytest.raises(ep_comm.ArgumentError, match="loads zero points into the wrong experts"):
        whole().Served(dataclasses.replace(small("awq_64"), hidden=192), tmp_path, dp=2, ep=True)


@on_ranks(1)
def test_a_model_that_goes_around_the_layer_does_not_start(h, tmp_path):
    from ep_comm.integrations.vllm._bypass import connect_whole_layers

    served, lines = whole().Served(gpt_oss(), tmp_path), h.log_lines()
    connect_whole_layers(SimpleNamespace(get_model=lambda: served.vllm), served.config)
    assert "MXFP4 weights" in lines()[-1]
    with pytest.raises(ep_comm.ArgumentError, match="brings MoE layers of its own"):
        connect_whole_layers(SimpleNamespace(get_model=torch.nn.Identity), served.config)
    routed(served).quant_method = SimpleNamespace()
    with pytest.raises(ep_comm.ArgumentError, match="runs it with SimpleNamespace"):
        connect_whole_layers(SimpleNamespace(get_model=lambda: served.vllm), served.config)


@on_ranks(1)
def test_other_backends_are_left_alone(h):
    register()
    with pytest.raises(ValueError, match="Unknown moe_backend='ep_com'"):
        h.config.KernelConfig(moe_backend="ep_com")
    assert h.config.KernelConfig(moe_backend="ep-comm").moe_backend == "ep_comm"
    from vllm.platforms import current_platform
    from vllm.v1.worker.worker_base import WorkerBase

    WorkerBase(h.settings(), 0, 0, "")
    assert not current_platform.get_moe_backends()
    assert not [name for name in sys.modules if name.startswith("ep_comm.") and ("_whole" in name or "_guard" in name)]


COMPILED = """
import pathlib, sys, torch, torch.distributed as dist
from tests.integrations import vllm_whole
from tests.integrations.test_vllm_whole_formats import BF16, small

folder = pathlib.Path(sys.argv[1])
dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
for kind in ("bf16", "awq"):
    served = vllm_whole.Served(small(kind), folder)
    block, x = served.block(), served.tokens(5)
    block.experts._forward_entry = torch.ops.vllm.moe_forward  # as on a GPU
    with served.step([5]), torch.inference_mode():
        y = torch.compile(block, fullgraph=True, backend="aot_eager")(x.clone())
    assert vllm_whole.distance(y, served.expected(x)) < BF16
"""


@pytest.mark.slow
def test_the_compiler_sees_one_operator(tmp_path):
    environment = os.environ | ENVIRONMENT | {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", COMPILED, tmp_path], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
