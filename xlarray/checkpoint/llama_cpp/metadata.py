"""Types the properties that a user sets.

llama.cpp refuses a file in which a key has another type.
"""

import contextlib
import functools
import json
import re
from collections.abc import Mapping

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType, GGUFWriter, Keys

from xlarray.checkpoint.properties import Property
from xlarray.errors import InvalidTypeError, InvalidValueError, Naming
from xlarray.shape.arguments import brief

_EXAMPLES = {"str": "x", "bool": True, "int": 1, "float": 1.0, "Sequence[str]": ["x"]}
_ABOUT_A_SOURCE = re.compile(r"general\.(base_model|dataset)\.[0-9]+\.\w+")


def given_properties(given: object, known: Mapping[str, Property]) -> dict[str, Property]:
    """Make properties of a user's values.

    A key has the type that it has in the model, or in llama.cpp, or else that of its value.
    """
    if not isinstance(given, Mapping) or not all(key and isinstance(key, str) for key in given):
        raise InvalidTypeError(f"metadata maps keys to values; got {brief(given)}")
    properties = {}
    for key, value in given.items():
        usual = _usual_properties(str(known.get(Keys.General.ARCHITECTURE)))
        like = Property.of("") if _ABOUT_A_SOURCE.fullmatch(key) else known.get(key, usual.get(key))
        with Naming(key, lambda key: f"metadata {brief(key)}"):
            if key.startswith("split."):
                raise InvalidValueError("--max-size sets it")
            properties[key] = new = _as_property(value, like)
            if key == Keys.General.ALIGNMENT and (new.integer or 0) < GGUF_DEFAULT_ALIGNMENT:
                raise InvalidValueError(f"llama.cpp needs at least {GGUF_DEFAULT_ALIGNMENT}")
    return properties


def _as_property(value: object, like: Property | None) -> Property:
    """Give a value the type of `like`. Text is read as JSON, unless that type is text."""
    is_text = like is not None and (like.kind, like.length) == (GGUFValueType.STRING, None)
    if isinstance(value, str) and not is_text:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, str | int | float | list):
        raise InvalidTypeError(f"a value is text, a number, a flag or a list; got {brief(value)}")
    if like is None:
        return Property.of(value)
    if (like.length is not None) != isinstance(value, list):
        form = "one value" if like.length is None else 'a list, such as ["a", "b"] in JSON'
        raise InvalidValueError(f"it is {form}; got {brief(value)}")
    return Property.typed(like.kind, value)


@functools.cache
def _usual_properties(architecture: str) -> dict[str, Property]:
    """Return an example for each key. The gguf package shows their types only by writing them."""
    writer = GGUFWriter(None, architecture)
    for name, method in vars(GGUFWriter).items():
        kinds = [
            kind for key, kind in getattr(method, "__annotations__", {}).items() if key != "return"
        ]
        if name.startswith("add_") and len(kinds) == 1 and kinds[0] in _EXAMPLES:
            writer.kv_data, known = [{}], writer.kv_data[0]  # or it would warn of a repeated key
            method(writer, _EXAMPLES[kinds[0]])
            writer.kv_data[0] |= known
    return {
        key: Property.of(one.value)
        if one.type is GGUFValueType.ARRAY
        else Property.typed(one.type, one.value)
        for key, one in writer.kv_data[0].items()
    }
