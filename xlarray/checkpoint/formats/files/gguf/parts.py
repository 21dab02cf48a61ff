"""A model that is split over several GGUF files. The first has its properties."""

import re

from gguf import Keys

from xlarray.checkpoint.formats.files.base import Contents
from xlarray.checkpoint.formats.files.gguf.reading import read
from xlarray.checkpoint.jobs import map_files
from xlarray.checkpoint.naming import naming
from xlarray.checkpoint.storage.files import Location
from xlarray.checkpoint.tensors.base import Tensor
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

_NUMBER, _COUNT = Keys.Split.LLM_KV_SPLIT_NO, Keys.Split.LLM_KV_SPLIT_COUNT
_TENSORS = Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT
_NAME = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})(\.gguf)", re.IGNORECASE)


def join(location: Location, given: Contents) -> Contents:
    """The whole model, from any of its files."""
    count = _integer(given, _COUNT) or 1
    if count == 1:
        return _without_split(given)
    if not (match := _NAME.fullmatch(location.name)) or int(match[2]) != count:
        raise InvalidValueError(
            f"this is one of {count:,} parts, which are found by names such as "
            f"model-00001-of-{count:05}.gguf"
        )
    names = [f"{match[1]}-{index + 1:05}-of-{count:05}{match[3]}" for index in range(count)]
    files = map_files(lambda name: (location.parent / name).open(), names, location.is_remote)

    def read_part(index: int) -> Contents:
        with naming(names[index]):
            part = read(files[index])
            expected = index, count, _integer(given, _TENSORS)
            if tuple(_integer(part, key) for key in (_NUMBER, _COUNT, _TENSORS)) != expected:
                raise InvalidValueError(f"it is not part {index + 1} of this model")
        return part

    parts = map_files(read_part, range(count), location.is_remote)
    tensors: dict[str, Tensor] = {}
    for part in parts:
        if twice := tensors.keys() & part.tensors.keys():
            raise InvalidValueError(f"tensor {brief(min(twice))} is in more than one part")
        tensors |= part.tensors
    if (total := _integer(given, _TENSORS)) != len(tensors):
        raise InvalidValueError(
            f"the parts have {len(tensors):,} tensors, but {_TENSORS} is {total}"
        )
    return _without_split(parts[0])._replace(
        tensors=tensors, files=dict(zip(names, files, strict=True))
    )


def _integer(contents: Contents, key: str) -> int | None:
    found = (contents.properties or {}).get(key)
    return found.integer if found else None


def _without_split(contents: Contents) -> Contents:
    keys = [key for key in contents.metadata if key not in (_NUMBER, _COUNT, _TENSORS)]
    return contents._replace(
        metadata={key: contents.metadata[key] for key in keys},
        properties={key: (contents.properties or {})[key] for key in keys},
    )
