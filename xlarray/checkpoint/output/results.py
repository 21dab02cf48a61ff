"""What any result needs: its tensors by name before it is written, and checks after."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from xlarray.checkpoint.checkpoint import Checkpoint, Output, keys_by_name
from xlarray.checkpoint.formats.folders.distributed import OFFSETS
from xlarray.checkpoint.formats.folders.ranks import RECORD
from xlarray.checkpoint.naming import in_natural_order, naming, warn
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief


def named_outputs(members: Sequence[Checkpoint]) -> dict[str, list[Output]]:
    """The tensors that each weight is stored as, by its key, in the natural order of new names."""
    weights = {key: member.outputs(key) for member in members for key in member.tensors}
    with naming(members[0].origin.location):
        keys_by_name((key, output.name) for key, outputs in weights.items() for output in outputs)
    return dict(sorted(weights.items(), key=lambda item: in_natural_order(item[1][0].name)))


def result_metadata(checkpoint: Checkpoint, metadata: Mapping[str, str]) -> dict[str, str]:
    """One rank's file may be cast on its own. After anything else its record would be untrue."""
    if checkpoint.origin.properties is not None:  # which describe a GGUF, and no other file
        metadata = {
            key: text for key, text in metadata.items() if key not in checkpoint.origin.metadata
        }
    untrue = (RECORD, OFFSETS) if checkpoint.is_rearranged else ()
    return {key: value for key, value in metadata.items() if key not in untrue}


def check_written(members: Sequence[Checkpoint], only_copy: Path | None = None) -> None:
    """Before a result appears. A loss is an error if the result would replace the only copy."""
    for member in members:
        for origin in member.origin, *member.adapters:
            origin.check_unchanged()
        losses = {key: loss for key, tensor in member.tensors.items() if (loss := tensor.loss())}
        for key in sorted(losses, key=in_natural_order):
            message = f"tensor {brief(key)}: {losses[key]}"
            if only_copy:
                raise InvalidValueError(
                    f"{message}. Nothing was written, since {only_copy} has the only copy"
                )
            warn(message)
