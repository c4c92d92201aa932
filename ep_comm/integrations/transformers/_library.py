"""transformers itself, which is imported only when it is used."""

from typing import Any

from ep_comm.data.errors import UnavailableError


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise UnavailableError("this needs transformers: install ep-comm with its 'transformers' extra") from error
    return transformers
