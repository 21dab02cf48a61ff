"""Every refusal is an `Error`, and also the built-in exception that Python would raise."""

from collections.abc import Callable
from typing import Any


class Error(Exception):
    """Every exception that xlarray raises on purpose derives from this one.

    Each is also the fitting built-in, such as a ValueError.

    >>> try:
    ...     xl.Shape.parse("f32[")
    ... except xl.Error as error:
    ...     print(isinstance(error, ValueError))
    True
    """


class InvalidValueError(Error, ValueError):
    pass


class RemediableError(InvalidValueError):
    """A caller may replace this refusal's remedy with one that fits its own case."""

    def __init__(self, fault: str, remedy: str = "") -> None:
        super().__init__(f"{fault}; {remedy}" if remedy else fault)
        self.fault = fault


class InvalidTypeError(Error, TypeError):
    pass


class OutOfBoundsError(Error, IndexError):
    pass


class ExchangeError(Error, BufferError):
    pass


class OutOfMemoryError(MemoryError, Error):
    """`MemoryError` comes first, or this could not be unpickled once Dask is imported."""


class DeviceError(Error, RuntimeError):
    """A device was lost, and so was the work that needed it."""


class FileError(Error, OSError):
    """It takes an error number, a reason and a file's name, as `OSError` does."""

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


class Naming:
    """This context puts what a refusal is about before its message.

    It is entered for each of a model's tensors, so it describes its subject only on a refusal.
    """

    __slots__ = ("_describe", "_subject")

    def __init__(self, subject: object, describe: Callable[[Any], str]) -> None:
        self._subject, self._describe = subject, describe

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, FileError):  # a FileError names its file already
            return
        if isinstance(error, OSError):
            raise file_error(error, self._describe(self._subject)) from None
        if isinstance(error, Error):
            raise type(error)(f"{self._describe(self._subject)}: {error}") from None


def file_error(error: OSError, name: str) -> FileError:
    """Convert an `OSError` to a `FileError` about the named file."""
    kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
    return kind(error.errno, error.strerror, name)
