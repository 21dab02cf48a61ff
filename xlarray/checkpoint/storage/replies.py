"""What a reply tells of a file, and whether it is the range that was asked for.

Every reply is compared with the version that was opened, so two versions are never mixed.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import NamedTuple, TypeAlias

from xlarray.checkpoint.storage.files import MAX_HEADER_BYTES
from xlarray.errors import InvalidValueError

Headers: TypeAlias = Mapping[str, str]  # by their names in lower case
Reader: TypeAlias = Callable[[int], Awaitable[bytes]]  # gives up to so many bytes of a body

ETAG, DATE = "etag", "last-modified"
_VALIDATORS = ETAG, DATE, "repr-digest", "digest", "x-goog-hash"


class Info(NamedTuple):
    """These facts identify one version of a file."""

    size: int | None
    validators: Headers  # if one of them changes, the file has changed
    strong: frozenset[str]  # the names of those that change whenever a byte does

    @classmethod
    def of(cls, headers: Headers) -> Info:
        validators = {name: headers[name] for name in _VALIDATORS if headers.get(name)}
        strong = set(validators)
        if headers.get(ETAG, "").startswith("W/"):
            strong.remove(ETAG)
        # The file could change again within this second, and keep its date.
        if DATE in strong and headers[DATE] == headers.get("date"):
            strong.remove(DATE)
        whole = headers.get("content-range", "").partition("/")[2]
        size = whole if "content-range" in headers else headers.get("content-length", "")
        is_told = re.fullmatch("[0-9]{1,18}", size) and not _is_encoded(headers)
        return cls(int(size) if is_told else None, validators, frozenset(strong))

    def check(self, later: Info) -> None:
        """Refuse unless a later reply is of the same version."""
        common = self.validators.keys() & later.validators.keys()
        if later.size not in (None, self.size) or any(
            self.validators[name] != later.validators[name] for name in common
        ):
            raise changed()
        if self.strong and self.strong.isdisjoint(common):
            raise unversioned()


def changed() -> InvalidValueError:
    return InvalidValueError("the file changed while it was being read; run the command again")


def unversioned() -> InvalidValueError:
    return InvalidValueError(
        "the server does not send a strong ETag, a date or a hash with each range, so two "
        "versions of the file could be mixed; download the file first"
    )


def range_header(span: range) -> str:
    return f"bytes={span.start}-{span.stop - 1}"


async def read_range(status: int, headers: Headers, read: Reader, info: Info, span: range) -> bytes:
    """Read a range's body after checking the headers, as it might be all of a file, or another."""
    held = headers.get("content-range", "").partition("/")[0]
    is_whole = status == HTTPStatus.OK and len(span) == info.size
    if _is_encoded(headers) or not (held or is_whole):
        raise InvalidValueError("this server does not send ranges; download the file first")
    info.check(Info.of(headers))
    if held and held != f"bytes {span.start}-{span.stop - 1}":
        raise OSError("the reply has another range")
    data = await read_at_most(read, len(span) + 1)
    if len(data) != len(span):
        raise OSError(f"the reply does not have the {len(span):,} bytes that were asked for")
    return data


async def read_listing(read: Reader) -> bytes:
    data = await read_at_most(read, MAX_HEADER_BYTES + 1)
    check_listing(len(data))
    return data


def check_listing(size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise InvalidValueError(
            f"the server's listing is larger than the limit, {MAX_HEADER_BYTES:,} bytes; "
            f"download the files first"
        )


async def read_at_most(read: Reader, size: int) -> bytes:
    pieces = []
    while size and (piece := await read(size)):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def _is_encoded(headers: Headers) -> bool:
    return headers.get("content-encoding", "") not in ("", "identity")
