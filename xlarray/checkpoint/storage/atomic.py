"""Writes that cannot leave half a file or folder, and that are on the disk when they return.

A result is made as a *draft* beside its target, and then renamed. At no time may more people read
the draft than may read the result.
"""

import contextlib
import ctypes
import errno
import itertools
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from xlarray.checkpoint.storage.local import check_regular
from xlarray.checkpoint.storage.permissions import PRIVATE, PUBLIC, Permissions
from xlarray.naming import naming_file
from xlarray.shape.arguments import brief

_NOT_EXECUTABLE = 0o666
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's


def check_target(path: Path, overwrite: bool, read: Iterable[Path] = ()) -> None:
    """Refuse a command's result before any work, if it would replace a file that must stay."""
    with naming_file(path):
        if path.exists() and any(file.exists() and path.samefile(file) for file in read):
            raise OSError(errno.EEXIST, "this is one of the files that are read; give another name")
        _replaced_file(Path(os.path.realpath(path)), overwrite)


@contextlib.contextmanager
def replacing(
    path: Path, overwrite: bool = True, permissions: Permissions = PUBLIC
) -> Iterator[BinaryIO]:
    """Give a new file that takes the place of `path` if, and only if, the block succeeds."""
    with drafting([path], overwrite, permissions) as [draft], draft.open("r+b") as file:
        yield file


@contextlib.contextmanager
def drafting(
    paths: Sequence[Path], overwrite: bool, permissions: Permissions, stale: Sequence[Path] = ()
) -> Iterator[list[Path]]:
    """Yield empty drafts that replace `paths` if, and only if, the block succeeds.

    The `stale` files are removed with the old ones. Like `open`, this follows a symbolic link,
    respects a read-only file, and keeps the owner and the mode, as far as `permissions` allows.
    """
    paths = [Path(os.path.realpath(path)) for path in paths]
    drafts = {path: _draft_beside(path) for path in paths}
    try:
        for path, draft in drafts.items():
            old = _replaced_file(path, overwrite)
            creating(draft, PRIVATE if old else permissions).close()
            if old:
                _take_after(path, draft, permissions)
        yield list(drafts.values())
        for draft in drafts.values():
            sync_file(draft)
        if not overwrite:  # another command may have been faster
            for path in paths:
                _replaced_file(path, overwrite)
        if len(paths) > 1 or stale:
            _replace_together(drafts, stale)
        else:
            drafts[paths[0]].replace(paths[0])
    except BaseException:
        _discard(*drafts.values())
        raise
    for folder in {path.parent for path in paths}:
        _sync_folder(folder)


def _replace_together(drafts: Mapping[Path, Path], stale: Sequence[Path]) -> None:
    """Replace several files. The first goes first and returns last, so no loader sees a mixture."""
    present = (path for path in (*drafts, *stale) if path.exists())
    olds = {path: _draft_beside(path).with_suffix(".replaced") for path in present}
    try:
        for path, old in olds.items():
            path.rename(old)
        for path in reversed(list(drafts)):
            drafts[path].rename(path)
    finally:
        if next(iter(drafts.values())).exists():  # it was cut short
            _discard(*(path for path, draft in drafts.items() if not draft.exists()))
            for path, old in reversed(olds.items()):
                if old.exists():
                    old.rename(path)
        _discard(*olds.values())


def creating(path: Path, permissions: Permissions) -> BinaryIO:
    """Open a new file within a draft."""
    mode = permissions.mode_in(path.parent) & _NOT_EXECUTABLE
    return open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode))


def make_folder(path: Path, permissions: Permissions) -> None:
    path.mkdir(permissions.mode_in(path.parent))


def check_vacant(folder: Path, is_replaced: Callable[[str], bool] | None = None) -> None:
    """Refuse a folder with files in it, since they may be anything.

    With `--overwrite`, `is_replaced` tells by a file's path whether the result takes its place.
    """
    if not folder.exists():
        Path(os.path.realpath(folder)).parent.stat()  # which raises if the parent is missing
    elif not folder.is_dir():
        raise OSError(errno.ENOTDIR, "this is a file, and the result is a folder")
    elif folder.samefile(".") or os.path.ismount(folder.resolve()):
        raise OSError(errno.EBUSY, "this folder is in use; name a new one inside it")
    elif is_replaced is None:
        if any(folder.iterdir()):
            raise OSError(errno.ENOTEMPTY, "this folder is not empty; remove it or name a new one")
    elif kept := next(itertools.filterfalse(is_replaced, _files_in(folder)), None):
        raise OSError(
            errno.ENOTEMPTY,
            f"this folder is not empty, and the result has nothing in place of its {brief(kept)}; "
            f"name a new folder",
        )


@contextlib.contextmanager
def creating_folder(
    path: Path, permissions: Permissions = PUBLIC, is_replaced: Callable[[str], bool] | None = None
) -> Iterator[Path]:
    """Give a folder to fill, which appears at `path` if, and only if, the block succeeds."""
    path = Path(os.path.realpath(path))
    draft, exists = _draft_beside(path), path.exists()
    old = draft.with_suffix(".replaced")
    try:
        make_folder(draft, PRIVATE if exists else permissions)
        if exists:
            _take_after(path, draft, permissions)
        yield draft
        _sync_tree(draft)
        check_vacant(path, is_replaced)  # something may have been put there meanwhile
        if not (path.exists() and _exchange(draft, path)):
            if path.exists():
                path.rename(old)
            draft.rename(path)
        _sync_folder(path.parent)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        _discard(draft, old)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, so that neither is ever missing. Tell whether the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    names = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0


def _files_in(folder: Path, prefix: str = "") -> Iterator[str]:
    """Yield the path of every entry below a folder that is no subfolder. Links are not followed."""
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() and not entry.is_symlink():
            yield from _files_in(entry, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name


def _draft_beside(path: Path) -> Path:
    return path.with_name(f".xlarray-{os.urandom(8).hex()}.partial")


def _replaced_file(path: Path, overwrite: bool) -> os.stat_result | None:
    """Find the file that a result would replace, and refuse if that may not happen."""
    try:
        status = path.stat()
    except FileNotFoundError:
        path.parent.stat()  # which raises if the folder is missing too
        return None
    check_regular(status)
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "this file is read-only")
    if not overwrite:
        raise FileExistsError(errno.EEXIST, "this file exists; --overwrite replaces it")
    if sys.platform == "win32":
        _check_not_in_use(path)
    return status


def _check_not_in_use(path: Path) -> None:
    """Refuse a mapped file before any work, since Windows can neither replace nor rename it."""
    try:
        path.replace(path)
    except PermissionError:
        raise OSError(
            errno.EBUSY,
            "this file is in use, as a source or by tensors that were loaded from it, and Windows "
            "cannot replace it then; give the result another name",
        ) from None


def _take_after(original: Path, draft: Path, permissions: Permissions) -> None:
    """Give a draft the owner and the permissions of what it will replace."""
    old, new = original.stat(), draft.stat()
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        try:
            os.chown(draft, old.st_uid, old.st_gid)
        except OSError:
            raise OSError(
                errno.EPERM,
                "replacing this would change its owner or its group; give the result another name",
            ) from None
    with contextlib.suppress(OSError):  # some file systems have no permissions
        shutil.copystat(original, draft)  # which copies access control lists too
        withheld = PUBLIC.mode & ~permissions.mode_for(old.st_gid)
        draft.chmod(stat.S_IMODE(old.st_mode) & ~withheld)


def _sync(descriptor: int) -> None:
    """Wait until the disk has a file. On macOS, `fsync` leaves it in the disk's own cache."""
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):  # network file systems have only `fsync`
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        _sync(file.fileno())


def _sync_tree(root: Path) -> None:
    for folder, _, names in os.walk(root):
        for name in names:
            sync_file(Path(folder, name))
        _sync_folder(Path(folder))


def _sync_folder(folder: Path) -> None:
    """Wait until the disk has the names in a folder."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows opens no folder, and a drop box may only be written to
        return
    try:
        _sync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # not every file system can
            raise
    finally:
        os.close(descriptor)


def _discard(*drafts: Path) -> None:
    """Remove drafts. An interrupt that comes meanwhile is raised afterwards."""
    try:
        for draft in drafts:
            with contextlib.suppress(OSError):
                if draft.is_dir():
                    shutil.rmtree(draft, ignore_errors=True)
                else:
                    draft.unlink()
    except (KeyboardInterrupt, SystemExit):
        _discard(*drafts)
        raise
