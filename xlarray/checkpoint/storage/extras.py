"""Libraries that only some sources need."""

import importlib
from typing import Any

from xlarray.errors import MissingExtraError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtraError(
            f"{purpose} needs {module}, which comes with the extra '{extra}': "
            f"pip install 'xlarray[{extra}]'"
        ) from None
