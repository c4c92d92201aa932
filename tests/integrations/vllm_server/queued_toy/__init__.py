"""`vllm_toy` for torchrun, with steps that are only queued when the worker returns, as a GPU's are."""


def platform_name():
    return f"{__name__}.platform.QueuedPlatform"
