"""Names in messages: errors and warnings that say which file or tensor they are about."""

import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator

from xlarray.errors import FileError, Naming, file_error
from xlarray.shape.arguments import brief, printable, some

_SHOWN_NAMES = 12


def naming(subject: object) -> Naming:
    """Put the name of a file or a tensor before the message of any refusal."""
    return Naming(subject, lambda subject: printable(str(subject)))


@contextlib.contextmanager
def naming_file(path: object) -> Iterator[None]:
    """Turn an `OSError` into a `FileError` about this path. Our own errors pass unchanged."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise file_error(error, printable(str(path))) from None


def naming_tensor(name: object) -> Naming:
    return Naming(name, lambda name: printable(f"tensor {brief(name)}"))


def warn(message: str) -> None:
    warnings.warn(printable(message), RuntimeWarning, stacklevel=1)


def listing(names: Iterable[str]) -> str:
    """List names for a message, in natural order. A long list is cut short."""
    return some([brief(name) for name in sorted(names, key=in_natural_order)], shown=_SHOWN_NAMES)


def skipping(names: Iterable[str], reason: str) -> str:
    """Word the warning about weights that are not read."""
    return f"skipped {listing(names)}: {reason}"


def in_natural_order(name: str) -> list[str | tuple[int, str]]:
    """Return a key that sorts layer 2 before layer 10."""
    words = re.split(r"([0-9]+)", name)
    key: list[str | tuple[int, str]] = list(words)
    for at in range(1, len(words), 2):
        digits = words[at].lstrip("0")
        key[at] = len(digits), digits  # `int` would refuse thousands of digits
    return key
