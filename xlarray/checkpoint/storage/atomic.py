"""Writes that cannot leave half a file or folder."""

import contextlib
import ctypes
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from xlarray.checkpoint.storage.local import check_regular

_AND_WAIT = 7  # SYNC_FILE_RANGE_WAIT_BEFORE, _WRITE and _WAIT_AFTER


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if, and only if, the block succeeds.

    Like `open`, it follows a symbolic link, respects a read-only file and keeps permissions.
    """
    path = Path(os.path.realpath(path))
    mode = None
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        check_regular(status)
        if not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "this file is read-only")
        if sys.platform == "win32":
            _check_not_in_use(path)
        mode = stat.S_IMODE(status.st_mode)

    draft = _draft_beside(path)
    try:
        with draft.open("x+b") as file:
            if mode is not None:
                with contextlib.suppress(OSError):  # some file systems have no permissions
                    draft.chmod(mode)
            yield file
            file.flush()
            # Otherwise a power cut could keep the rename and lose the contents.
            if mode is not None or not _write_out(file):
                sync(file)
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def sync(file: BinaryIO) -> None:
    """Wait until the disk has it. On macOS, `fsync` leaves it in the disk's own cache."""
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):  # network file systems have only `fsync`
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            return
    os.fsync(file.fileno())


def _check_not_in_use(path: Path) -> None:
    """Windows neither replaces nor renames a file that is mapped, which is best known at once."""
    try:
        path.replace(path)
    except PermissionError:
        raise OSError(
            errno.EBUSY,
            "this file is in use, as a source or by tensors that were loaded from it, and Windows "
            "cannot replace it then; give the result another name",
        ) from None


def _write_out(file: BinaryIO) -> bool:
    """Hand a file's contents to the disk, if the system can do so without a sync.

    That is enough where nothing is replaced. A journal makes the disk empty its own cache before
    it records the new name, and we are spared that wait, which can be seconds in a virtual machine.
    """
    if sys.platform != "linux":
        return False
    whole = ctypes.c_int64(0)
    if ctypes.CDLL(None, use_errno=True).sync_file_range(file.fileno(), whole, whole, _AND_WAIT):
        if (number := ctypes.get_errno()) in (errno.ENOSYS, errno.EINVAL, errno.EPERM):
            return False
        raise OSError(number, os.strerror(number))
    return True


def check_vacant(folder: Path) -> None:
    """A folder with files in it is never replaced: they may be anything."""
    if not folder.exists():
        Path(os.path.realpath(folder)).parent.stat()
    elif not folder.is_dir():
        raise OSError(errno.ENOTDIR, "this is a file, and the result is a folder")
    elif any(folder.iterdir()):
        raise OSError(errno.ENOTEMPTY, "this folder is not empty; remove it or name a new one")
    elif folder.samefile(".") or os.path.ismount(folder.resolve()):
        raise OSError(errno.EBUSY, "this folder is in use; name a new one inside it")


@contextlib.contextmanager
def creating_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which appears at `path` if, and only if, the block succeeds."""
    path = Path(os.path.realpath(path))
    draft = _draft_beside(path)
    try:
        draft.mkdir()
        yield draft
        if path.exists():
            with contextlib.suppress(OSError):
                shutil.copymode(path, draft)
            path.rmdir()
        draft.rename(path)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def _draft_beside(path: Path) -> Path:
    return path.with_name(f".xlarray-{os.urandom(8).hex()}.partial")
