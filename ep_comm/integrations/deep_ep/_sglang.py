"""The `sglang.srt.plugins` entry point. SGLang imports it even when ep_comm is off, so it imports little."""

import os

from ep_comm.integrations.deep_ep import install


def register() -> None:
    """Does nothing unless EP_COMM_DEEP_EP is 1."""
    if os.environ.get("EP_COMM_DEEP_EP") != "1":
        return
    # If SGLang skipped our platform plugin and imported a real DeepEP, this puts that in its log.
    install()
    from ep_comm.integrations.deep_ep._sglang_guard import install_guard

    install_guard()
