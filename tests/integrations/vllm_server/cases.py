"""The servers of the check."""

import dataclasses
import json

from tests.integrations import vllm_cpu
from tests.integrations.vllm_server.checkpoints import GptOss, Granite, Qwen
from tests.integrations.vllm_server.models import Model
from tests.integrations.vllm_server.shared_experts import Glm, Llama4

BF16, FP8 = Model(1024, fp8=False), Model(1024, fp8=True)
# vLLM pads narrower rows for DeepEP's low-latency mode.
WIDE_FP8 = Model(2048, fp8=True)


@dataclasses.dataclass(frozen=True)
class Case:
    model: Model | Qwen | Granite
    flags: str = ""
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    replicas: int = 2
    workers_per_replica: int = 1
    transport: str | None = None
    """What ep_comm must say that it used, if the case names one."""
    stalled: str | None = None
    """Which replica stalls at the end: the one that is "idle", or the one that is "serving" a request."""
    for_good: bool = False
    """The stalled replica never comes back. Otherwise it does just after the timeout, and the engines run on."""
    recovery: str | None = None
    """With fault tolerance, what follows a fault at the end: "retry" after a stall, or "scale_down" after a death."""
    sleeps: bool = False
    recorded: bool = False
    refusal: str | None = None
    """If the server must not start, a part of the error."""
    offline: bool = False
    """torchrun starts an offline `LLM` in the place of a server. Its answers are compared only with its own."""

    @property
    def is_whole(self):
        """ep_comm runs the whole layer. Such a case is compared with fp32, since stock vLLM can't run them all."""
        return "--moe-backend ep_comm" in self.flags

    @property
    def in_graphs(self):
        return "--enforce-eager" not in self.flags and "deepep_high_throughput" not in self.flags


def stock(model):
    return f"stock_{model.name}"


def yardstick(model):
    return f"stock_{model.name}_one_rank"


def _references(model):
    """The yardstick is as right as the stock server, but rounds in other places."""
    return {
        stock(model): Case(model, _DEEP_GEMM if model.fp8 else ""),
        yardstick(model): Case(model, "--enforce-eager --moe-backend triton", replicas=1),
    }


def _adapter(transport):
    return {"environment": {"EP_COMM_TRANSPORT": transport}, "transport": transport.replace("auto", "one_sided")}


def _whole(model, flags="", tp=1, replicas=1, **more):
    if tp > 1:
        flags += f" --tensor-parallel-size {tp} --distributed-executor-backend mp --disable-custom-all-reduce"
    sizes = {"replicas": replicas, "workers_per_replica": tp}
    return Case(model, f"--moe-backend ep_comm {flags}", transport="one_sided", **sizes, **more)


_EPLB = {"num_redundant_experts": 2, "step_interval": 16, "window_size": 8, "use_async": False}
_EPLB_FLAGS = "--enable-eplb --eplb-config " + json.dumps(_EPLB | {"communicator": "torch_nccl"}).replace(" ", "")
_DEEP_GEMM = "--moe-backend deep_gemm"
_DEEP_EP = {"EP_COMM_DEEP_EP": "1"}
_LOW_LATENCY = f"{_DEEP_GEMM} --all2all-backend deepep_low_latency"
_HIGH_THROUGHPUT = f"{_DEEP_GEMM} --all2all-backend deepep_high_throughput"
_V2 = f"{_DEEP_GEMM} --all2all-backend deepep_v2"
_MICROBATCHES = "--enable-dbo --dbo-decode-token-threshold 4 --dbo-prefill-token-threshold 16"
# Two replicas of three have just enough slots, so they must load experts from the disk.
_SPARE_SLOTS = '--enable-eplb --eplb-config {"num_redundant_experts":8,"use_async":false,"communicator":"torch_nccl"}'
_SLEEP = "--enable-sleep-mode"
_TENSOR_PARALLEL = "--tensor-parallel-size 2 --distributed-executor-backend mp --disable-custom-all-reduce"

REFERENCES = _references(BF16) | _references(FP8) | _references(WIDE_FP8)
# They start in this order. The slowest goes first, and the fp8 cases find the references' kernels already compiled.
CASES = {
    "bf16_tp2": Case(BF16, _TENSOR_PARALLEL, **_adapter("one_sided"), workers_per_replica=2, stalled="idle"),
    "bf16_one_sided": Case(BF16, **_adapter("one_sided"), stalled="idle"),
    "bf16_two_sided": Case(BF16, **_adapter("two_sided"), stalled="idle"),
    "bf16_naive": Case(BF16, **_adapter("naive"), stalled="idle", for_good=True),
    "bf16_two_level": Case(BF16, **_adapter("two_level"), stalled="serving", for_good=True),
    "bypassed": Case(BF16, "--enforce-eager", _DEEP_EP, refusal="none of its tokens went through ep_comm"),
    "external_launcher": Case(BF16, "--async-scheduling", **_adapter("one_sided"), offline=True),
    "external_launcher_tp2": Case(
        BF16,
        "--tensor-parallel-size 2",
        **_adapter("one_sided"),
        workers_per_replica=2,
        refusal="several workers a replica under external_launcher",
        offline=True,
    ),
    "fp8": Case(FP8, _DEEP_GEMM, **_adapter("auto"), stalled="serving", for_good=True),
    "fp8_eager": Case(
        FP8,
        f"{_DEEP_GEMM} --enforce-eager --no-async-scheduling",
        **_adapter("one_sided"),
        stalled="idle",
        recorded=True,
    ),
    "deepep_low_latency": Case(WIDE_FP8, _LOW_LATENCY, _DEEP_EP, stalled="idle"),
    "deepep_high_throughput": Case(WIDE_FP8, _HIGH_THROUGHPUT, _DEEP_EP, stalled="idle", for_good=True),
    "deepep_low_latency_dbo": Case(WIDE_FP8, f"{_LOW_LATENCY} {_MICROBATCHES}", _DEEP_EP),
    "deepep_high_throughput_dbo": Case(WIDE_FP8, f"{_HIGH_THROUGHPUT} {_MICROBATCHES}", _DEEP_EP),
    "deepep_v2": Case(WIDE_FP8, _V2, _DEEP_EP, stalled="idle"),
    "deepep_v2_expanded": Case(WIDE_FP8, _V2 + ' --kernel-config {"deepep_v2_do_expand":true}', _DEEP_EP),
    "deepep_retry": Case(WIDE_FP8, _LOW_LATENCY, _DEEP_EP, recovery="retry"),
    "deepep_scale_down": Case(WIDE_FP8, f"{_LOW_LATENCY} {_SPARE_SLOTS}", _DEEP_EP, replicas=3, recovery="scale_down"),
    "deepep_sleep": Case(WIDE_FP8, f"{_LOW_LATENCY} {_SLEEP}", _DEEP_EP, sleeps=True),
    "bf16_sleep": Case(BF16, _SLEEP, **_adapter("one_sided"), sleeps=True),
    "whole_sleep": _whole(Qwen("fp8_block"), _SLEEP, replicas=2, sleeps=True),
    "whole_granite": _whole(Granite()),
    "whole_granite_dp2": _whole(Granite(), replicas=2, stalled="idle"),
    "whole_awq_tp4": _whole(Qwen("awq"), tp=4),
    "whole_awq_tp8": _whole(Qwen("awq"), tp=8),
    "whole_gptq_tp4": _whole(Qwen("gptq"), tp=4),
    "whole_gptq_tp8": _whole(Qwen("gptq"), tp=8),
    "whole_mxfp4_tp2": _whole(GptOss("mxfp4", intermediate=320), tp=2),
    "whole_nvfp4": _whole(Qwen("compressed_nvfp4")),
    "whole_fp8_eplb": _whole(Qwen("fp8_block"), _EPLB_FLAGS, replicas=2, stalled="serving", for_good=True),
    "whole_int4_dp2_tp2": _whole(Qwen("compressed_int4"), tp=2, replicas=2),
    "whole_shared_glm": _whole(Glm()),
    "whole_shared_glm_dp2_tp2": _whole(Glm(), tp=2, replicas=2),
    "whole_shared_llama4_dp2": _whole(Llama4(), replicas=2),
    "whole_shared_llama4_dp2_tp2": _whole(Llama4(), tp=2, replicas=2),
    "whole_shared_cut": _whole(Qwen("bf16", shared=256), tp=2, replicas=2, refusal="cuts this model's shared experts"),
    "whole_reloaded": _whole(Qwen("fp8_block"), "--load-format dummy"),
    "whole_batch_invariant": _whole(Qwen("bf16"), environment={"VLLM_BATCH_INVARIANT": "1"}),
}


def on_the_cpu(case):
    """The whole layer's torch experts, under vLLM's real server. There are no graphs, and no kernel of ours runs."""
    environment = case.environment | vllm_cpu.ENVIRONMENT
    # vLLM frees nothing of its own there, but its engines and workers still get the calls.
    flags = f"{case.flags.replace(_SLEEP, '')} --enforce-eager"
    return dataclasses.replace(case, flags=flags, environment=environment, transport="all_to_all")
