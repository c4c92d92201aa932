"""A platform and a worker with which vLLM's real server and engines run on the CPU, around one toy MoE layer."""


def platform_name():
    return f"{__name__}.platform.ToyPlatform"
