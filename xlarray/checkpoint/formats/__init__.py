"""Opens any checkpoint, by the table of folder formats here or of file formats in `files`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from xlarray.checkpoint.checkpoint import CONFIG, Origin
from xlarray.checkpoint.formats.files import check_whole, open_file
from xlarray.checkpoint.formats.folders import model, orbax
from xlarray.checkpoint.formats.folders.filenames import further_weights, is_dcp, visible_files
from xlarray.checkpoint.formats.folders.index import all_unread, common_metadata
from xlarray.checkpoint.storage import locate
from xlarray.checkpoint.storage.files import EntryKind, Location
from xlarray.errors import Error, InvalidValueError
from xlarray.naming import naming, skipping, warn
from xlarray.paths import PathLike
from xlarray.shape.arguments import integer


class FolderFormat(NamedTuple):
    recognises: Callable[[Mapping[str, EntryKind]], bool]  # by the names in the folder
    open: Callable[[Location, Mapping[str, EntryKind]], Origin | list[Origin]]


def _open_dcp(folder: Location, entries: Mapping[str, EntryKind]) -> Origin:
    from xlarray.checkpoint.formats.folders import dcp  # which loads the reader of pickles

    return dcp.open_dcp(folder, entries)


# The first that recognises a folder opens it.
FOLDER_FORMATS = (
    FolderFormat(model.has_usual_weights, model.open_model),
    FolderFormat(is_dcp, _open_dcp),
    FolderFormat(orbax.recognises, orbax.open_orbax),
    FolderFormat(lambda entries: True, model.open_model),
)


def open_or_list(location: Location) -> Origin | list[Origin]:
    """Open a checkpoint, or each file of a folder that does not say how they belong together."""
    found: Origin | list[Origin]
    if location.is_folder():
        entries = location.list()
        folder_format = next(row for row in FOLDER_FORMATS if row.recognises(entries))
        found = folder_format.open(location, entries)
    else:
        found = open_file(location)
        check_whole(found)
    for origin in found if isinstance(found, list) else [found]:
        _warn(origin)
    return found


def open_origin(source: PathLike) -> Origin:
    """Open a checkpoint, but not its components. Only headers are read."""
    location = locate(source)
    return model.whole(open_or_list(location), location)


def with_config(origin: Origin, folder: PathLike | None) -> Origin:
    """Make the origin use the config and the tokenizer of another model's folder."""
    if folder is None:
        return origin
    location = locate(folder)
    origin.refuse_pipeline("given a config")
    if origin.properties is not None:
        with naming(origin.location):
            raise InvalidValueError(
                "a GGUF holds its own settings and tokenizer, and takes no config"
            )
    location = location.parent if location.name == CONFIG else location
    if not (location.is_folder() and (location / CONFIG).exists()):
        with naming(location):
            raise InvalidValueError(f"--config takes a folder that has a {CONFIG}")
    return replace(origin, config_folder=location)


def with_ways(origin: Origin, ways: int | None) -> Origin:
    """Take the user's word for the number of ranks."""
    if ways is None:
        return origin
    if (ways := integer(ways, "the number of ways", 1)) != (origin.ways or 1):
        with naming(origin.location):
            raise InvalidValueError(f"{ways} ranks were expected, but there are {origin.ways or 1}")
    return replace(origin, may_lack_ranks=False)


def weights_beside_config(origin: Origin) -> Origin | None:
    """Open the model that a supplied config was saved with, if that is there."""
    folder = origin.config_folder
    if folder is None or not model.has_usual_weights(entries := folder.list()):
        return None
    try:
        return model.whole(model.open_model(folder, entries), folder)
    except Error:  # such as an index whose files were never downloaded
        return None


def open_components(origin: Origin) -> list[Origin]:
    components = [model.open_component(origin, name) for name in origin.components]
    for component in components:
        _warn(component)
    return components


def open_members(source: PathLike) -> list[Origin]:
    """Open a checkpoint or, if it is a pipeline, its components, for a command that only reads."""
    return members_of(open_origin(source))


def members_of(origin: Origin, with_components: bool = False) -> list[Origin]:
    """List the origin or its components, and warn of weights in the folder that they lack."""
    components = open_components(origin) if with_components or origin.is_pipeline else []
    if origin.may_lack_ranks:
        warn(
            f"{origin.location}: these files do not record how many ranks wrote them, so a lost "
            f"last one can go unnoticed; there are {origin.ways or 1}"
        )
    unread = [] if components else [f"{name}/" for name in origin.components]
    for member in origin, *components:
        if member.is_folder:
            names = visible_files(member.location.list())
            beside = [name for name in names if name not in member.files]
            unread += [member.prefix + name for name in further_weights(beside, member.stem)]
    if unread:
        reason = "they are not among the model's own weights; give their paths to read them"
        warn(f"{origin.location}: {skipping(unread, reason)}")
    return components if origin.is_pipeline else [origin, *components]


def as_one(members: Sequence[Origin]) -> Origin:
    if not members[0].prefix:
        return members[0]
    return Origin(
        members[0].location.parent,
        dict(sorted((key, tensor) for m in members for key, tensor in m.tensors.items())),
        common_metadata(members),
        {m.prefix + name: file for m in members for name, file in m.files.items()},
        is_folder=True,
        unread=all_unread(members),
    )


def _warn(origin: Origin) -> None:
    for warning in origin.warnings:
        warn(f"{origin.location}: {warning}")
