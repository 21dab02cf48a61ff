"""Every refusal is an `Error`, and also the built-in exception that Python would raise."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """The base of every exception that xlarray raises on purpose.

    Each is also the fitting built-in, such as a ValueError.

    >>> try:
    ...     xl.Shape.parse("f32[")
    ... except xl.Error as error:
    ...     print(isinstance(error, ValueError))
    True
    """


class InvalidValueError(Error, ValueError):
    pass


class InvalidTypeError(Error, TypeError):
    pass


class OutOfBoundsError(Error, IndexError):
    pass


class ExchangeError(Error, BufferError):
    pass


class OutOfMemoryError(MemoryError, Error):
    """With its bases the other way round, it cannot be unpickled once Dask is imported."""


class DeviceError(Error, RuntimeError):
    """A device was lost, and the work that needed it."""


class FileError(Error, OSError):
    """Made from an error number, a reason and a file's name."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}"


class MissingFileError(FileError, FileNotFoundError):
    pass


class MissingKeyError(Error, KeyError):
    pass


class MissingAttributeError(Error, AttributeError):
    pass


class MissingExtraError(Error, ImportError):
    pass


@contextlib.contextmanager
def prefixing(subject: str) -> Iterator[None]:
    """Put what a refusal is about before its message. One about a file has its subject already."""
    try:
        yield
    except FileError:
        raise
    except Error as error:
        raise type(error)(f"{subject}: {error}") from None


def file_error(error: OSError, name: str) -> FileError:
    """The system's refusal as ours, about the file of this name."""
    kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
    return kind(error.errno, error.strerror, name)
