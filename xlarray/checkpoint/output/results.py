"""What any result needs: its tensors by name before it is written, and checks after."""

from collections.abc import Iterable, Mapping, Sequence

from xlarray.checkpoint.checkpoint import TREE, Checkpoint, Origin, Output, keys_by_name
from xlarray.checkpoint.findings import losses
from xlarray.checkpoint.formats.folders.distributed import OFFSETS
from xlarray.checkpoint.formats.folders.ranks import RECORD
from xlarray.checkpoint.storage.permissions import PUBLIC, Permissions
from xlarray.errors import InvalidValueError
from xlarray.naming import in_natural_order, listing, naming, naming_tensor


def named_outputs(members: Sequence[Checkpoint]) -> dict[str, list[Output]]:
    """Return each weight's stored tensors by its key, in the natural order of the new names."""
    weights = {key: member.outputs(key) for member in members for key in member.tensors}
    with naming(members[0].origin.location):
        keys_by_name((key, output.name) for key, outputs in weights.items() for output in outputs)
    return dict(sorted(weights.items(), key=lambda item: in_natural_order(item[1][0].name)))


def result_metadata(checkpoint: Checkpoint, metadata: Mapping[str, str]) -> dict[str, str]:
    """Return the metadata without the entries that would be untrue of the result.

    A rank's record of its cuts survives a cast, but no rearrangement. A tree's record needs all its
    tensors under their names.
    """
    if checkpoint.origin.properties is not None:  # which describe a GGUF, and no other file
        metadata = {
            key: text for key, text in metadata.items() if key not in checkpoint.origin.metadata
        }
    untrue = {RECORD, OFFSETS} if checkpoint.is_rearranged else set()
    if TREE in metadata:
        names = {output.name for output in checkpoint.all_outputs()}
        if names != set(checkpoint.origin.tensors):
            untrue.add(TREE)
    return {key: value for key, value in metadata.items() if key not in untrue}


def origins_of(members: Iterable[Checkpoint]) -> list[Origin]:
    """List the origins that the members' values are read from, with their adapters."""
    return [origin for member in members for origin in (member.origin, *member.adapters)]


def common_permissions(members: Iterable[Checkpoint]) -> Permissions:
    """Return the permissions that all origins share, so that private weights stay private."""
    permissions = PUBLIC
    for origin in origins_of(members):
        permissions &= origin.folder_permissions
        for file in origin.files.values():
            permissions &= file.permissions
    return permissions


def check_written(members: Sequence[Checkpoint], findings: Sequence[object]) -> None:
    """Refuse a finished draft if its source has changed, or if any tensor is spoilt."""
    for origin in origins_of(members):
        origin.check_unchanged()
    tensors = {key: tensor for member in members for key, tensor in member.tensors.items()}
    if spoilt := losses(tensors, findings):
        first, *others = sorted(spoilt, key=in_natural_order)
        more = f". This would also spoil {listing(others)}" if others else ""
        with naming(members[0].origin.location), naming_tensor(first):
            raise InvalidValueError(f"{spoilt[first]}{more}")
