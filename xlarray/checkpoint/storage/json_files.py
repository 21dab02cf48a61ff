"""JSON objects, in headers and in files of their own."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from xlarray.checkpoint.storage.files import MAX_HEADER_BYTES, File, Location, check_fetched
from xlarray.errors import InvalidValueError
from xlarray.naming import naming
from xlarray.shape.arguments import brief


def read_json(file: File) -> dict[str, Any]:
    with naming(file.label):
        if file.size > MAX_HEADER_BYTES:
            raise InvalidValueError(f"this is larger than the limit, {MAX_HEADER_BYTES:,} bytes")
        check_fetched(text := file.read_bytes(0, file.size))
        return json_object(text, "this")


def read_optional(path: Location) -> dict[str, Any]:
    return read_json(path.open()) if path.exists() else {}


def json_bytes(fields: Mapping[str, Any] | list[Any]) -> bytes:
    return json.dumps(fields, indent=2).encode() + b"\n"


def json_object(text: bytes | str, subject: str) -> dict[str, Any]:
    if not isinstance(fields := json_value(text, subject), dict):
        raise InvalidValueError(f"{subject} must be a JSON object; got {brief(fields)}")
    return fields


def json_value(text: bytes | str, subject: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"{subject} is not valid JSON: {error}") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{brief(name)} appears more than once")
    return fields
