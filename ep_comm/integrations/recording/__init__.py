"""Records a stock vLLM or SGLang if EP_COMM_RECORD is set, whatever moves its tokens.

Servers import this package in every process once ep_comm is installed. So it imports nothing until it is asked to.
"""

import os

__all__ = ["register_sglang", "register_vllm"]


def register_vllm() -> None:
    """The `vllm.general_plugins` entry point."""
    if os.environ.get("EP_COMM_RECORD"):
        from ep_comm.integrations.recording._vllm import install

        install()


def register_sglang() -> None:
    """The `sglang.srt.plugins` entry point."""
    if os.environ.get("EP_COMM_RECORD"):
        from ep_comm.integrations.recording._sglang import install

        install()
