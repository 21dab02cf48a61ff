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
    """Blame a file for the system's refusals, and leave ours as they are."""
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
    """Names for a message, in their natural order. Many are cut short."""
    return some([brief(name) for name in sorted(names, key=in_natural_order)], shown=_SHOWN_NAMES)


def skipping(names: Iterable[str], reason: str) -> str:
    """The warning for weights that are not read."""
    return f"skipped {listing(names)}: {reason}"


def in_natural_order(name: str) -> list[str | tuple[int, str]]:
    """A key that sorts layer 2 before layer 10."""
    words = re.split(r"([0-9]+)", name)
    numbers = [word.lstrip("0") for word in words]
    return [(len(numbers[at]), numbers[at]) if at % 2 else word for at, word in enumerate(words)]
