"""A folder served on 127.0.0.1, as a web server, as S3 and as the Hugging Face Hub would."""

import contextlib
import http.server
import json
import re
import socket
import threading
import zlib
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

BUCKET, REPOSITORY = "bucket", "owner/model"
COMMIT = "c0ffee01" * 5  # the only revision whose files the Hub gives


def tag(path):
    return f"{zlib.crc32(path.read_bytes()):040x}"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        url, root = urlsplit(self.path), self.server.folder
        path, query = unquote(url.path), parse_qs(url.query)
        self.server.authorizations.add(self.headers.get("Authorization"))
        self.server.requests.append(self.path)
        if self.server.intercept(self, path):
            return None
        if found := re.fullmatch(rf"/api/\w+/{REPOSITORY}/tree/{COMMIT}/?(.*)", path):
            return self.hub_listing(root / found[1], query)
        if re.fullmatch(rf"/api/\w+/{REPOSITORY}(/revision/.+)?", path):
            return self.reply(200, json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode())
        if "list-type" in query:
            return self.reply(200, self.bucket_listing(query.get("prefix", [""])[0]))
        file = root / re.sub(
            rf"^/({BUCKET}/|(datasets/)?{REPOSITORY}/resolve/{COMMIT}/)?", "", path
        )
        if file.is_dir() and path.endswith("/"):
            names = [
                "../",
                "?sort=size",
                *(quote(p.name) + "/" * p.is_dir() for p in file.iterdir()),
            ]
            page = "".join(f'<a href="{name}">entry</a>' for name in names)
            return self.reply(200, f"<html>{page}</html>".encode(), {"Content-Type": "text/html"})
        return self.send_file(file) if file.is_file() else self.reply(404)

    do_HEAD = do_GET

    def send_file(self, file):
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        fault = self.server.before(file, range(int(span[1]), int(span[2]) + 1)) if span else None
        if isinstance(fault, int):
            return self.reply(fault)
        data = file.read_bytes()
        headers = self.server.validators(self.command, f'"{zlib.crc32(data):040x}"')
        if self.headers.get("If-Match", headers.get("ETag")) != headers.get("ETag"):
            return self.reply(412)
        if span and int(span[1]) >= len(data):
            return self.reply(416)
        if not span or fault == "whole":
            return self.reply(200, data, headers)
        start, stop = int(span[1]), min(int(span[2]) + 1, len(data))
        start, stop = (0, stop - start) if fault == "other range" else (start, stop)
        self.server.sent.append((file.name, start, stop))
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self.reply(206, data[start:stop], headers, is_cut=fault == "cut")

    def reply(self, status, body=b"", headers=(), is_cut=False):
        self.send_response_only(status)
        for key, value in dict(headers, **{"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.close_connection = is_cut
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)
        return True

    def flood(self, status, headers=()):
        """Send a body of no stated length, until the client hangs up or has taken 256 MiB."""
        self.send_response_only(status)
        for key, value in dict(headers, Connection="close").items():
            self.send_header(key, value)
        self.end_headers()
        for _ in range(256 if self.command == "GET" else 0):
            self.wfile.write(bytes(1 << 20))
            self.server.flooded_megabytes += 1
        return True

    def hub_listing(self, folder, query):
        def entry(path):
            fields = {"path": path.relative_to(self.server.folder).as_posix(), "type": "directory"}
            if path.is_dir():
                return fields | {"oid": "0"}
            return fields | {"type": "file", "size": path.stat().st_size, "oid": tag(path)}

        if not folder.is_dir():
            return self.reply(404)
        paths = sorted(folder.glob("**/*" if query.get("recursive") == ["True"] else "*"))
        start = int(query.get("cursor", [0])[0])
        stop, headers = start + self.server.page_size, {}
        if stop < len(paths):
            following = f"{self.server.url}{self.path.partition('&')[0]}&cursor={stop}"
            headers["Link"] = f'<{following}>; rel="next"'
        return self.reply(200, json.dumps(list(map(entry, paths[start:stop]))).encode(), headers)

    def bucket_listing(self, prefix):
        folder, entries = self.server.folder / prefix, []
        for path in sorted(folder.iterdir()) if folder.is_dir() else ():
            key = prefix + path.name
            if path.is_dir():
                entries.append(f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>")
            else:
                facts = f'<Size>{path.stat().st_size}</Size><ETag>"{tag(path)}"</ETag>'
                entries.append(f"<Contents><Key>{key}</Key>{facts}</Contents>")
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()


class Server(http.server.ThreadingHTTPServer):
    """`before(file, span)` may answer a request for a range with a status, or name a fault.

    `intercept(handler, path)` may answer any request itself, and then returns true.
    `validators(method, tag)` gives the headers that tell a file's version.
    """

    request_queue_size = 64

    def __init__(self, folder):
        self._connections = []
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = Path(folder).absolute(), f"http://127.0.0.1:{self.server_port}"
        self.sent, self.requests, self.authorizations = [], [], set()
        self.page_size, self.flooded_megabytes = 1000, 0
        self.before = lambda file, span: None
        self.intercept = lambda handler, path: False
        self.validators = lambda method, tag: {"ETag": tag}

    def process_request(self, request, address):
        self._connections.append(request)
        super().process_request(request, address)

    def server_close(self):
        """Hang up, or each connection that a client keeps alive would keep its thread."""
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        super().server_close()

    def handle_error(self, request, address):
        """A client may hang up on a reply that it does not want."""

    @property
    def environment(self):
        """For a process that reads s3:// and hf:// from here, and asks no other host."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": "hf_made_up",
            "no_proxy": "127.0.0.1",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }


@contextlib.contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
