"""transformers itself, which is imported only when it is used."""

from typing import Any

from ep_comm.data.errors import UnavailableError


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise UnavailableError("this needs transformers: install ep-comm with its 'transformers' extra") from error
    return transformers


def is_stock_implementation(name: str | None) -> bool:
    """Whether transformers ships this experts implementation. One that a program registered may compute anything."""
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    functions = [known[name] for known in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS) if name in known]
    return {getattr(function, "__module__", "").partition(".")[0] for function in functions} == {"transformers"}
