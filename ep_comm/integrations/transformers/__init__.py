"""Expert parallelism for Hugging Face models."""

from ep_comm.integrations.transformers._convert import expert_parallel
from ep_comm.integrations.transformers._dense import load_without_experts
from ep_comm.integrations.transformers._parallel import ExpertParallel

__all__ = ["ExpertParallel", "expert_parallel", "load_without_experts"]
