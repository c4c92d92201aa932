"""The names of the `triton` backend's main loops. Checking one loads no kernel."""

from ep_comm.data.errors import ArgumentError

LOOPS = ("auto", "plain", "hopper", "block_scaled")


def check_loop(loop: str, backend: str) -> None:
    if not isinstance(loop, str) or loop not in LOOPS:
        raise ArgumentError(f"unknown loop {loop!r}; the loops are {', '.join(LOOPS)}")
    if loop != "auto" and backend not in ("auto", "triton"):
        raise ArgumentError(f"loop {loop!r} is a main loop of backend 'triton', not of {backend!r}")
