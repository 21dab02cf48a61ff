"""The kinds of URL. fsspec talks to each, and a class here says what is particular to it."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from typing import Any, TypeAlias
from urllib.parse import quote, unquote, urlsplit

from xlarray.checkpoint.storage.extras import import_extra
from xlarray.errors import InvalidValueError

Info: TypeAlias = Mapping[str, Any]  # fsspec's description of a file

_TIMEOUT_SECONDS = 60


def changed() -> InvalidValueError:
    return InvalidValueError("the file changed while it was being read; run the command again")


class Protocol:
    """One that lists folders and reads ranges as fsspec's base class expects."""

    extra = "remote"
    libraries: tuple[str, ...]
    version_keys: tuple[str, ...]  # of a file's info: they change when its contents do

    def connect(self, url: str) -> Any:
        scheme = urlsplit(url).scheme
        for library in self.libraries:
            import_extra(library, self.extra, f"reading {scheme}://")
        fsspec = import_extra("fsspec", self.extra, f"reading {scheme}://")
        return fsspec.filesystem(scheme, **self.options(url))

    def options(self, url: str) -> dict[str, Any]:
        return {}

    def split(self, url: str) -> tuple[str, str]:
        """The part that names a place, and the query that follows it."""
        return url.rstrip("/"), ""

    def child(self, url: str, name: str) -> str:
        place, query = self.split(url)
        return f"{place}/{name}{query}"

    def name(self, url: str) -> str:
        return self.split(url)[0].rpartition("/")[2]

    def is_folder(self, system: Any, url: str) -> bool:
        return bool(self.info(system, url)["type"] == "directory")

    def list(self, system: Any, url: str) -> dict[str, bool]:
        """Whether each entry is a folder."""
        entries = system.ls(self.split(url)[0], detail=True)
        return {e["name"].rpartition("/")[2]: e["type"] == "directory" for e in entries}

    def info(self, system: Any, url: str) -> Info:
        return dict(system.info(self.split(url)[0]))

    def version(self, info: Info) -> tuple[object, ...]:
        return tuple(info.get(key) for key in ("size", *self.version_keys))

    def fetch(self, system: Any, url: str, info: Info, span: range) -> bytes:
        data: bytes = system.cat_file(url, start=span.start, end=span.stop)
        return data

    def tensorstore_spec(self, system: Any, url: str) -> dict[str, Any]:
        raise NotImplementedError


class Hub(Protocol):
    libraries = ("huggingface_hub",)
    version_keys = ("blob_id", "xet_hash")

    def fetch(self, system: Any, url: str, info: Info, span: range) -> bytes:
        # By default it would read megabytes ahead.
        data: bytes = system.cat_file(url, start=span.start, end=span.stop, cache_type="none")
        return data

    def tensorstore_spec(self, system: Any, url: str) -> dict[str, Any]:
        from huggingface_hub import get_token

        base = system.url(url).replace("/tree/", "/resolve/", 1).rstrip("/") + "/"
        headers = [f"Authorization: Bearer {token}"] if (token := get_token()) else []
        return {"driver": "http", "base_url": base, "headers": headers}


class S3(Protocol):
    extra = "s3"
    libraries = ("s3fs",)
    version_keys = ("ETag",)

    def tensorstore_spec(self, system: Any, url: str) -> dict[str, Any]:
        bucket, path, _ = system.split_path(self.split(url)[0])
        spec = {"driver": "s3", "bucket": bucket, "path": f"{path}/" if path else ""}
        # tensorstore finds the credentials by itself, but not another endpoint than Amazon's.
        settings = system.s3.meta
        if not urlsplit(settings.endpoint_url).netloc.endswith(".amazonaws.com"):
            spec |= {"endpoint": settings.endpoint_url, "aws_region": settings.region_name}
        return spec | ({"aws_credentials": {"type": "anonymous"}} if system.anon else {})


class Web(Protocol):
    """A folder's URL ends in a slash, and its entries are the links on the server's page for it."""

    libraries = ("aiohttp",)
    version_keys = ("ETag", "Last-Modified")

    def options(self, url: str) -> dict[str, Any]:
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
        return {
            "client_kwargs": {"timeout": timeout, "trust_env": True},  # proxies and ~/.netrc
            "encoded": "?" in url,  # a signed URL must be sent as it is
            "simple_links": False,
        }

    def split(self, url: str) -> tuple[str, str]:
        place, mark, query = url.partition("#")[0].partition("?")
        return place.rstrip("/"), mark + query

    def child(self, url: str, name: str) -> str:
        return super().child(url, quote(name))

    def name(self, url: str) -> str:
        return unquote(super().name(url))

    def is_folder(self, system: Any, url: str) -> bool:
        return urlsplit(url).path.endswith("/")

    def list(self, system: Any, url: str) -> dict[str, bool]:
        folder = self.split(url)[0] + "/"
        links = [link.removeprefix(folder) for link in system.ls(folder, detail=False)]
        links = [link.removeprefix("./") for link in links if "?" not in link and "#" not in link]
        return {unquote(link.removesuffix("/")): link.endswith("/") for link in links}

    def info(self, system: Any, url: str) -> Info:
        try:
            info = dict(system.info(url))
        except FileNotFoundError as error:  # fsspec's word for any failure
            raise error.__cause__ or error from None
        if info["size"] is None:
            raise InvalidValueError(
                "the server does not tell its size, so this is no file that can be read in ranges"
            )
        return info

    def fetch(self, system: Any, url: str, info: Info, span: range) -> bytes:
        async def check(reply: Any) -> None:
            """Before the body is read: it might be the whole file, or part of another."""
            reply.raise_for_status()
            for key in self.version_keys:
                if key in info and reply.headers.get(key, info[key]) != info[key]:
                    raise changed()
            held, _, size = reply.headers.get("Content-Range", "").partition("/")
            if size not in ("", "*", str(info["size"])):
                raise changed()
            if not held and len(span) < info["size"]:
                raise InvalidValueError("this server does not send ranges; download the file first")
            if held and held != f"bytes {span.start}-{span.stop - 1}":
                raise OSError(errno.EIO, os.strerror(errno.EIO) + ": the reply has another range")

        options = {"raise_for_status": check, "headers": {"Accept-Encoding": "identity"}}
        data: bytes = system.cat_file(url, start=span.start, end=span.stop, **options)
        return data

    def tensorstore_spec(self, system: Any, url: str) -> dict[str, Any]:
        return {"driver": "http", "base_url": self.child(url, "")}


PROTOCOLS: dict[str, Protocol] = {"hf": Hub(), "http": Web(), "https": Web(), "s3": S3()}
