"""Stock servers with EP_COMM_RECORD set and the faults planted. All ranks share one GPU."""

import dataclasses
import os

from tests.integrations.recording_check import faults
from tests.integrations.sglang_server import cases as sglang_cases
from tests.integrations.sglang_server import installation
from tests.integrations.sglang_server import server as sglang
from tests.integrations.vllm_server import cases as vllm_cases
from tests.integrations.vllm_server import server as vllm
from tests.integrations.vllm_server.cases import BF16, FP8, WIDE_FP8
from tests.integrations.vllm_server.models import EXPERTS, Model

_TIMEOUT_S = 120
_NO_SCALES = tuple(fault for fault in faults.FAULTS if fault != faults.SCALES)


@dataclasses.dataclass(frozen=True)
class Case:
    server: str
    model: Model
    flags: str
    faults: tuple = faults.FAULTS
    experts_per_rank: int | None = EXPERTS // 2
    replicas: int = 2
    on_deep_ep: bool = False
    """The real DeepEP can't share a GPU between ranks. So ep_comm's `Buffer` runs under the server's code for it."""
    environment: dict = dataclasses.field(default_factory=dict)


_TENSOR_PARALLEL = "--tensor-parallel-size 2 --distributed-executor-backend mp --disable-custom-all-reduce"
_LOW_LATENCY = "--moe-backend deep_gemm --all2all-backend deepep_low_latency"
_SGLANG_DEEP_EP = "--moe-a2a-backend deepep --deepep-mode auto --attn-dp-size 2 --enable-dp-lm-head"
CASES = {
    "vllm_fp8": Case("vllm", FP8, "--moe-backend triton"),
    "vllm_bf16": Case("vllm", BF16, "--moe-backend triton", _NO_SCALES),
    "vllm_bf16_tp2": Case("vllm", BF16, f"--moe-backend triton {_TENSOR_PARALLEL}", _NO_SCALES, None, replicas=1),
    "vllm_fp8_low_latency": Case("vllm", WIDE_FP8, _LOW_LATENCY, on_deep_ep=True),
    "sglang_fp8_deep_ep": Case("sglang", WIDE_FP8, _SGLANG_DEEP_EP, on_deep_ep=True),
    "sglang_fp8": Case("sglang", WIDE_FP8, "--ep-size 2 --moe-runner-backend triton", _NO_SCALES),
    "sglang_bf16_tp2": Case("sglang", BF16, "--moe-runner-backend triton", _NO_SCALES, None),
}


class _Sglang(sglang.Server):
    variables = {}

    def _environment(self, rank):
        return super()._environment(rank) | self.variables


def server_for(case, folder, port):
    """`folder` gets the model, the logs, the `recording`, and the files `start` and `fault` that steer the server."""
    case.model.save(folder / "model")
    variables = case.environment | {
        "EP_COMM_RECORD": str(folder / "recording"),
        "EP_COMM_RECORD_START_FILE": str(folder / "start"),
        faults.FILE_VARIABLE: str(folder / "fault"),
    }
    if case.server == "vllm":
        _declare(folder / "server", "vllm.general_plugins", "register_vllm")
        variables |= {"EP_COMM_DEEP_EP": "1"} if case.on_deep_ep else {}
        settings = vllm_cases.Case(case.model, case.flags, variables, case.replicas, 2 // case.replicas)
        return vllm.Server(settings, folder / "model", folder / "server", port, _TIMEOUT_S)
    _declare(folder, "sglang.srt.plugins", "register_sglang")
    paths = [installation.prepare(folder)[0], str(installation.ROOT), str(installation.ROOT / "kernels")]
    settings = sglang_cases.Case(case.flags, on_ep_comm=case.on_deep_ep)
    server = _Sglang("server", settings, folder, os.pathsep.join(paths), port, _TIMEOUT_S)
    server.variables = variables
    return server


def _declare(folder, group, function):
    """The recorder's entry point is repeated, since an installed ep_comm may be older than the checkout."""
    metadata = folder / "recording_check-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: recording_check\nVersion: 0\n")
    points = f"ep_comm_record = ep_comm.integrations.recording:{function}", f"faults = {faults.__name__}:{function}"
    (metadata / "entry_points.txt").write_text("\n".join((f"[{group}]", *points)))


def wait_until_up(server, seconds):
    (server.wait_until_up if isinstance(server, sglang.Server) else server.wait_until_healthy)(seconds)


def log_of(server):
    return "".join(log.read_text(errors="replace") for log in getattr(server, "logs", None) or [server.log])
