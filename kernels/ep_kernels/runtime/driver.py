"""The CUDA driver, which is imported only when a GPU is used."""

from typing import Any


def driver() -> Any:
    from cuda.bindings import driver

    return driver


def call(name: str, *args: Any) -> Any:
    status, *values = getattr(driver(), name)(*args)
    if int(status):
        raise RuntimeError(f"{name} failed with {status.name}")
    return values[0] if values else None
