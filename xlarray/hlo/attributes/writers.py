"""Write each kind of attribute value as text."""

import functools
import json
from collections.abc import Iterable, Mapping

from xlarray.hlo.attributes.readers import Alias, AxisPadding, ConvolutionAxes, Range, WindowAxis

_ESCAPES = {
    **{byte: f"\\{byte:03o}" for byte in range(256) if not 32 <= byte < 127},
    **{ord(char): f"\\{name}" for char, name in zip("\n\r\t\"'\\", "nrt\"'\\", strict=True)},
}
_TEXT_IN_METADATA = "op_type", "op_name", "source_file", "deduplicated_name", "scheduling_name"


def flag(value: bool) -> str:
    return "true" if value else "false"


def listed(items: Iterable[object]) -> str:
    return f"{{{','.join(map(str, items))}}}"


def integer_lists(lists: Iterable[Iterable[int]]) -> str:
    return listed(map(listed, lists))


def quoted(text: str | bytes) -> str:
    data = text if isinstance(text, bytes) else text.encode()
    return f'"{data.decode("latin-1").translate(_ESCAPES)}"'


@functools.lru_cache(maxsize=256)
def json_or_quoted(text: str | bytes) -> str:
    """Quote text unless it is a JSON object, which XLA prints without quotes."""
    try:
        is_object = text.isascii() and isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        is_object = False
    if not is_object:
        return quoted(text)
    return (text.decode() if isinstance(text, bytes) else text).strip()


def metadata(fields: Mapping[str, str]) -> str:
    pairs = (
        f"{key}={quoted(value) if key in _TEXT_IN_METADATA else value}"
        for key, value in fields.items()
    )
    return f"{{{' '.join(pairs)}}}"


def frontend_attributes(fields: Mapping[str, str]) -> str:
    return listed(f"{key}={json_or_quoted(value)}" for key, value in sorted(fields.items()))


def aliases(entries: Iterable[Alias], kinds: Iterable[str] = ()) -> str:
    """Write aliases. Those of a module each have a kind, and those of an instruction have none."""
    remaining, texts = iter(kinds), []
    for result_path, number, path in entries:
        parts = filter(None, [str(number), listed(path), next(remaining, "")])
        texts.append(f"{listed(result_path)}: ({', '.join(parts)})")
    return listed(texts)


def ranges(entries: Iterable[Range]) -> str:
    return f"{{{', '.join(f'[{start}:{limit}:{stride}]' for start, limit, stride in entries)}}}"


def padding(axes: Iterable[AxisPadding]) -> str:
    return "x".join("_".join(map(str, axis)) for axis in axes)


def window(axes: tuple[WindowAxis, ...]) -> str:
    fields = {
        "size": ([str(axis.size) for axis in axes], None),
        "stride": ([str(axis.stride) for axis in axes], "1"),
        "pad": ([f"{axis.low}_{axis.high}" for axis in axes], "0_0"),
        "lhs_dilate": ([str(axis.base_dilation) for axis in axes], "1"),
        "rhs_dilate": ([str(axis.window_dilation) for axis in axes], "1"),
        "rhs_reversal": ([str(int(axis.reversed)) for axis in axes], "0"),
    }
    given = (
        f"{key}={'x'.join(texts)}"
        for key, (texts, usual) in fields.items()
        if set(texts) != {usual}
    )
    return f"{{{' '.join(given)}}}"


def convolution_axes(axes: ConvolutionAxes) -> str:
    def labels(numbers: tuple[int, ...], letters: str) -> str:
        found = dict(zip(numbers, letters + "0123456789", strict=False))
        return "".join(found.get(axis, "?") for axis in range(len(numbers)))

    return f"{labels(axes.input, 'bf')}_{labels(axes.kernel, 'io')}->{labels(axes.output, 'bf')}"
