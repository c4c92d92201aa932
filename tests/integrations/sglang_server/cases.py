"""The servers of the check."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Case:
    flags: str
    ranks: int = 2
    on_ep_comm: bool = False
    stages: int = 1
    """Of the pipeline. The ranks are numbered stage by stage."""

    @property
    def ranks_per_stage(self):
        return self.ranks // self.stages

    @property
    def has_dp_attention(self):
        """Then a step's first exchange is ours. Otherwise it is an all-reduce, which only SGLang's watchdog ends."""
        return "--attn-dp-size" in self.flags

    @property
    def modes(self):
        """What ep_comm must say that it served."""
        is_v2 = "deepep_v2" in self.flags
        return (
            ("V2 API with a host sync", "V2 API without a host sync") if is_v2 else ("normal mode", "low-latency mode")
        )


_DEEP_EP = "--moe-a2a-backend deepep --deepep-mode auto"
# Each rank poses as a node, which the direct mode refuses. A prefill chunk must fit the buffer's capacity.
_DEEP_EP_V2 = "--moe-a2a-backend deepep_v2 --deepep-v2-mode hybrid --chunked-prefill-size 1024"

# The yardstick is as right as the stock server, but rounds in other places.
REFERENCES = {
    "stock": Case("--ep-size 2 --moe-runner-backend triton"),
    "yardstick": Case("--moe-runner-backend triton --cuda-graph-backend-decode disabled", ranks=1),
}
CASES = {
    "dp_attention": Case(f"{_DEEP_EP} --attn-dp-size 2 --enable-dp-lm-head", on_ep_comm=True),
    "tensor_parallel": Case(_DEEP_EP, on_ep_comm=True),
    "deepep_v2": Case(f"{_DEEP_EP_V2} --attn-dp-size 2 --enable-dp-lm-head", on_ep_comm=True),
    "pipeline": Case(f"{_DEEP_EP} --attn-dp-size 2 --enable-dp-lm-head", ranks=4, on_ep_comm=True, stages=2),
}
