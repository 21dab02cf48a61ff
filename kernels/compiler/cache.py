"""The cache keeps compiled object code on disk.

Each kernel has a file of its own, in a folder named after everything that shapes machine code. A
file appears whole, by a rename, and carries a checksum of its name and contents. A file that
cannot be read is only a cache miss. A process marks the folder that it uses, and whoever makes a
new folder removes those that have long been unused.
"""

import contextlib
import functools
import hashlib
import os
import re
import sys
import time
from pathlib import Path

import llvmlite
import platformdirs

from xlarray.kernels.machine import TARGET

UNUSED_DAYS = 30
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The user may keep other things beside the cache, so only these names are ever removed.
_FOLDER_NAME, _FILE_NAME = r"[0-9a-f]{20}", r"\w+_[0-9a-f]{20}(\.[0-9a-f]{16})?"


def _fingerprint() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    # Each release of Numba has its own of llvmlite, which is far quicker to ask.
    tools = sys.version, llvmlite.__version__, TARGET
    return hashlib.sha256(b"\0".join([repr(tools).encode(), *sources])).hexdigest()[:20]


ROOT = Path(os.environ.get("XLARRAY_CACHE_DIR") or platformdirs.user_cache_dir("xlarray"))
FOLDER = ROOT.absolute() / _fingerprint()


def read(name: str) -> bytes | None:
    try:
        stored = (FOLDER / name).read_bytes()
    except OSError:
        return None
    _mark_as_used()
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(name, code) else None


def write(name: str, code: bytes) -> None:
    draft = FOLDER / f"{name}.{os.urandom(8).hex()}"
    if not FOLDER.exists():
        # Others may read it, as a container's user must, but only its owner may add code.
        FOLDER.mkdir(mode=0o755, parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            _remove_unused()
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=0o644)) as file:
            file.write(_checksum(name, code) + code)
        draft.replace(FOLDER / name)
    finally:
        draft.unlink(missing_ok=True)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(f"{FOLDER.name}/{name}".encode() + code).digest()


@functools.cache
def _mark_as_used() -> None:
    with contextlib.suppress(OSError):
        os.utime(FOLDER)


def _remove_unused() -> None:
    long_ago = time.time() - UNUSED_DAYS * 24 * 3600
    for folder in FOLDER.parent.iterdir():
        if not re.fullmatch(_FOLDER_NAME, folder.name) or folder.is_symlink():
            continue
        with contextlib.suppress(OSError):
            if folder.stat().st_mtime < long_ago:
                for path in folder.iterdir():
                    if re.fullmatch(_FILE_NAME, path.name):
                        path.unlink()
                folder.rmdir()
