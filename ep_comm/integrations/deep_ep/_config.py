"""DeepEP's tuning record and size hints. ep_comm tunes and sizes itself, so neither changes what a buffer does."""

import dataclasses
import functools

from ep_comm.data import config as settings
from ep_comm.integrations.deep_ep._channels import OPEN_BATCHES
from ep_kernels.numerics.sizes import round_up

# The hint isn't told top_k, which changes it by well under 1%.
_USUAL_TOP_K = 8


@dataclasses.dataclass
class Config:
    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """The peer memory of normal mode: its rings."""
        return settings.Config.ring_bytes

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


def low_latency_bytes(capacity: int, hidden: int, ranks: int, experts: int) -> int:
    """The peer memory of low-latency mode."""
    config = settings.Config(hidden, experts, _USUAL_TOP_K, capacity, max_in_flight=OPEN_BATCHES)
    return config.memory("one_sided", ranks).peer


@functools.lru_cache(maxsize=256)
def elastic_bytes(capacity: int, hidden: int, top_k: int, ranks: int) -> int:
    """The peer memory of V2 without a host sync. Megatron asks for it in every layer."""
    config = settings.Config(hidden or 1, ranks, top_k or _USUAL_TOP_K, capacity or 1)
    return round_up(config.memory("one_sided", ranks).peer, 2 * 2**20)
