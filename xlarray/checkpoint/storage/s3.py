"""`s3://`: s3fs finds the credentials and the endpoint, and each read names the ETag it expects."""

from __future__ import annotations

import functools
import os
from collections.abc import Awaitable, Callable, Iterator
from http import HTTPStatus
from typing import Any, TypeVar

from xlarray.checkpoint.storage.protocols import MAX_PAGES, Listing, Protocol
from xlarray.checkpoint.storage.replies import (
    ETAG,
    Info,
    changed,
    range_header,
    read_at_most,
    read_listing,
    read_range,
)
from xlarray.checkpoint.storage.retries import StatusError, patiently
from xlarray.errors import InvalidValueError

Result = TypeVar("Result")

_VERSION = "?versionId="
_ERROR_BYTES = 64 << 10


class S3(Protocol):
    extra = "s3"
    libraries = ("s3fs",)

    def split(self, url: str) -> tuple[str, str]:
        place, mark, version = url.partition(_VERSION)
        return place.rstrip("/"), mark + version

    def is_folder(self, url: str) -> bool:
        if self._object(url)["Key"] and not url.endswith("/"):
            try:
                self._call("head_object", self._object(url), _headers, is_first=True)
                return False
            except StatusError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
        self.list(url)  # which refuses if there is no such folder either
        return True

    def read_folder(self, url: str) -> Listing:
        entries: Listing = {}
        for page in self._pages(url):
            folders = [entry["Prefix"][:-1] for entry in page.get("CommonPrefixes", ())]
            files = [entry["Key"] for entry in page.get("Contents", ())]
            entries |= {key.rpartition("/")[2]: True for key in folders}
            entries |= {key.rpartition("/")[2]: False for key in files}
        if not entries and self._object(url)["Key"]:  # a folder is only the start of some keys
            raise StatusError(HTTPStatus.NOT_FOUND, {})
        return entries

    def info(self, url: str) -> Info:
        return Info.of(self._call("head_object", self._object(url), _headers))

    def fetch(self, url: str, info: Info, span: range) -> bytes:
        async def read(reply: Any) -> bytes:
            status, body = reply["ResponseMetadata"]["HTTPStatusCode"], reply["Body"]
            try:
                return await read_range(status, await _headers(reply), body.read, info, span)
            finally:
                body.close()

        arguments = self._object(url) | {"Range": range_header(span)}
        if ETAG in info.strong:
            arguments["IfMatch"] = info.validators[ETAG]
        try:
            return self._call("get_object", arguments, read)
        except StatusError as error:
            if error.status == HTTPStatus.PRECONDITION_FAILED:
                raise changed() from None
            raise

    def _object(self, url: str) -> dict[str, str]:
        place, version = self.split(url)
        bucket, key, _ = _system(os.getpid()).split_path(place)
        named = {"VersionId": version.removeprefix(_VERSION)} if version else {}
        return {"Bucket": bucket, "Key": key, **named}

    def _pages(self, url: str) -> Iterator[Any]:
        async def whole(reply: Any) -> Any:
            return reply

        folder = self._object(url)
        prefix = f"{folder['Key']}/" if folder["Key"] else ""
        arguments = {"Bucket": folder["Bucket"], "Prefix": prefix, "Delimiter": "/"}
        for _ in range(MAX_PAGES):
            yield (page := self._call("list_objects_v2", arguments, whole))
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]
        raise InvalidValueError(f"the bucket's listing has more than {MAX_PAGES:,} pages")

    def _call(
        self,
        operation: str,
        arguments: dict[str, str],
        read: Callable[[Any], Awaitable[Result]],
        is_first: bool = False,
    ) -> Result:
        """Call the client directly, as s3fs would share cached listings and retry at once."""
        from botocore.exceptions import ClientError, NoCredentialsError
        from fsspec.asyn import sync

        system = _system(os.getpid())

        async def exchange() -> Result:
            await system.set_session()
            client = await system.get_s3(arguments["Bucket"])
            try:
                return await read(await getattr(client, operation)(**arguments, **system.req_kw))
            except NoCredentialsError:
                raise InvalidValueError(
                    "no credentials were found; for a public bucket, set FSSPEC_S3_ANON=true"
                ) from None
            except ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                raise StatusError(status, await _headers(error.response)) from None

        result: Result = patiently(lambda: sync(system.loop, exchange), is_first)
        return result


async def _headers(reply: Any) -> dict[str, str]:
    return dict(reply["ResponseMetadata"]["HTTPHeaders"])


class _Body:
    """This object stands in for a reply whose body has been read."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    async def read(self) -> bytes:
        return self._data


@functools.cache
def _system(process: int) -> Any:
    import fsspec
    from aiobotocore.httpsession import AIOHTTPSession

    class BoundedSession(AIOHTTPSession):  # type: ignore[misc]
        """This session limits listings and errors, which aiobotocore would read to any length."""

        async def send(self, request: Any) -> Any:
            is_object, request.stream_output = request.stream_output, True
            reply = await super().send(request)
            is_error = reply.status_code >= HTTPStatus.MULTIPLE_CHOICES
            if is_error or not is_object:
                async with reply.raw as raw:
                    read = raw.content.read
                    body = read_at_most(read, _ERROR_BYTES) if is_error else read_listing(read)
                    reply.raw = _Body(await body)
            return reply

    given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    ours = {"http_session_cls": BoundedSession, "retries": {"total_max_attempts": 1}}
    return fsspec.filesystem("s3", config_kwargs=given | ours, skip_instance_cache=True)
