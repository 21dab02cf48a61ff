"""`save`, `save_async` and `save_sharded`."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeAlias

from xlarray.checkpoint.commands.load import Loaded, Tensors
from xlarray.checkpoint.formats.files import check_one_value, format_named
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS
from xlarray.checkpoint.state import background, saving
from xlarray.checkpoint.state.contents import Contents, as_flat
from xlarray.checkpoint.state.leaves import is_dtensor
from xlarray.checkpoint.state.meetings import Meeting
from xlarray.checkpoint.state.ranks import write_rank
from xlarray.checkpoint.storage.atomic import check_vacant, replacing
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.literal.literal import unwrap
from xlarray.naming import naming, naming_tensor
from xlarray.paths import PathLike, as_path
from xlarray.pytrees import Tree
from xlarray.runtime.array import Array
from xlarray.shape.arguments import brief

_Writer: TypeAlias = Callable[[Contents], None]


def save(
    path: PathLike,
    tensors: Any,
    metadata: Mapping[str, str] | None = None,
    *,
    group: Any = None,
    timeout: float = 120,
) -> None:
    """Write a tree to a safetensors file or a split folder, or one value to a .npy or .pb file.

    Args:
        path: a file or, if it ends in `/`, a folder. The old one stays whole until the new one is
            complete.
        tensors: a mapping of names to arrays, which may be lazy. Or any tree of dicts, lists,
            tuples and JAX's nodes, whose leaves are arrays, numbers, text and None. For .npy and
            .pb it is one value, in a mapping or on its own.
        metadata: text by key. What `open` or `load` returned keeps its own unless this is given.
        group: the process group of torch whose ranks all make this call, and write one folder. For
            a tree with DTensors it is by default that of all ranks.
        timeout: such a save fails once a rank has been silent or absent for this many seconds.

    Equal content gives equal bytes.

    >>> xl.save("a.safetensors", {"w": np.ones(2)}, {"format": "pt"})
    >>> xl.load("a.safetensors").metadata
    {'format': 'pt'}
    """
    file = as_path(path)
    if (file_format := format_named(file.name)) and file_format.holds_one_value:
        with naming(file):
            if metadata is not None:
                raise InvalidValueError(f"a {file.suffix} file has no place for metadata")
            tensors = tensors if isinstance(tensors, Mapping) else {file.stem: tensors}
            check_one_value(tensors, file_format)
            if file_format.serialize:
                data = file_format.serialize(unwrap(*tensors.values()))
                with replacing(file) as opened:
                    opened.write(data)
                return
    with _planned(path, tensors, metadata, group, timeout) as (contents, write):
        background.wait_for(file)
        write(contents)


def save_async(
    path: PathLike,
    tree: Any,
    metadata: Mapping[str, str] | None = None,
    *,
    group: Any = None,
    timeout: float = 120,
) -> Future[None]:
    """Copy a tree's values, and return a future while they are saved in the background.

    Args:
        path: a safetensors file or, if it ends in `/`, a split folder.
        tree: as for `save`. It may change as soon as the call returns.
        metadata: as for `save`.
        group: as for `save`.
        timeout: as for `save`.

    Saves to one path finish in order, and the process waits for all of them when it exits. A call
    first waits until the earlier ones hold no more than 1 GiB. A failure is logged, and if nobody
    asks its future for the outcome, the process exits with a status other than 0.

    >>> saving = xl.save_async("a.safetensors", {"model": {"w": np.ones(2)}, "step": 9})
    >>> saving.result()
    >>> list(xl.load("a.safetensors"))
    ['model.w']
    """
    file = as_path(path)
    _check_safetensors(file, "save_async writes no such format; give a .safetensors file")
    with _planned(path, tree, metadata, group, timeout) as (contents, write):
        pending = background.start(
            file, contents.byte_size, lambda: functools.partial(write, contents.copied())
        )
    for scheduler in {array._state.scheduler for array in contents.arrays.values()}:
        scheduler.stay_open_for(pending)
    return pending


def save_sharded(
    path: PathLike,
    arrays: Mapping[str, Array],
    metadata: Mapping[str, str] | None = None,
    *,
    split: bool = False,
) -> None:
    """Write one client's arrays as a safetensors file, with the bytes that `xl.save` would write.

    Args:
        path: where to write. Every device must be able to write there.
        arrays: maps names to Arrays.
        metadata: text by key.
        split: make a new split folder instead, with a file for each device in the order of their
            ids.

    Nothing appears unless all devices succeed.

    >>> a = xl.device_put([1, 2], xl.Client().devices[0])
    >>> xl.checkpoint.save_sharded("a.safetensors", {"w": a})
    >>> xl.load("a.safetensors")["w"]
    s64[2]{0} {1, 2}
    """
    path = as_path(path).absolute()
    if not isinstance(arrays, Mapping) or not arrays:
        raise InvalidTypeError(f"expected a mapping of names to xl.Array; got {brief(arrays)}")
    for name, array in arrays.items():
        if not isinstance(array, Array):
            with naming_tensor(name):
                raise InvalidTypeError(f"expected an xl.Array; got {brief(array)}")
    with naming(path):
        if split:
            check_vacant(path)
        elif format_named(path.name) is not SAFETENSORS:
            raise InvalidValueError("the name must end in .safetensors, unless split=True")
    contents = Contents.of(Tree.of(arrays), metadata, has_record=False)
    background.wait_for(path)
    if split:
        saving.write_folder(path, contents)
    else:
        saving.write_file(path, contents, by_devices=True)


@contextlib.contextmanager
def _planned(
    path: PathLike, x: Any, metadata: object, group: Any, timeout: float
) -> Iterator[tuple[Contents, _Writer]]:
    """Make all the checks that need no values. If the block fails, any other ranks hear of it."""
    target = as_path(path).absolute()
    is_folder = os.fsdecode(path).endswith(("/", os.sep)) or os.path.isdir(target)
    if metadata is None and isinstance(x, Tensors):
        metadata = x.metadata
    x = x._without_copies() if isinstance(x, Loaded) else x
    flat = as_flat(x) if group is None else None
    tree = flat or Tree.of(x)
    if flat is None:
        _check_safetensors(target, "this format cannot hold a tree; give a .safetensors file")

    with contextlib.ExitStack() as stack:
        check, write = saving.check_file, functools.partial(saving.write_file, target)
        if is_folder:
            check, write = saving.check_folder, functools.partial(saving.write_folder, target)
        if group is not None or any(map(is_dtensor, tree.leaves.values())):
            if not is_folder and format_named(target.name):
                folder = brief(f"{as_path(path).with_suffix('')}/")
                raise InvalidValueError(
                    f"each rank writes a file, so give a folder: {folder}. For one file, save each "
                    f"DTensor's full_tensor()"
                )
            meeting = Meeting(target, group, timeout)
            stack.enter_context(meeting.telling_of_failure())
            check = saving.check_folder
            write = functools.partial(write_rank, target, meeting=meeting)
        contents = Contents.of(tree, metadata, has_record=flat is None)
        check(target, contents)
        yield contents, write


def _check_safetensors(path: Path, refusal: str) -> None:
    if format_named(path.name) not in (None, SAFETENSORS):
        with naming(path):
            raise InvalidValueError(refusal)
