"""Checking that a checkpoint's tensors are the model which its config describes.

A loader fills whatever it does not find with random numbers, and says so only in a log. So a tensor
that is missing, has other dimensions or would be skipped is refused here.
"""

from __future__ import annotations

import shlex
from dataclasses import replace

from xlarray.checkpoint.arrays import look_alike
from xlarray.checkpoint.checkpoint import CONFIG, Checkpoint
from xlarray.checkpoint.formats import weights_beside_config
from xlarray.checkpoint.joined import Joined
from xlarray.checkpoint.models.architectures import kind_of
from xlarray.checkpoint.models.config import untied
from xlarray.checkpoint.models.conventions import is_embedding, is_head
from xlarray.checkpoint.models.fit import Fit
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.quantized import Quantized
from xlarray.checkpoint.schemes import SCHEMES
from xlarray.checkpoint.schemes.declarations import whole_section
from xlarray.checkpoint.schemes.recognition import is_fp8_matrix, missing_scales, recognise
from xlarray.checkpoint.steps.mending import mending_renames
from xlarray.errors import InvalidValueError
from xlarray.naming import naming_tensor, warn
from xlarray.shape.arguments import brief


def fitted(
    checkpoint: Checkpoint, *, is_changed: bool, has_config: bool, by_names: bool
) -> Checkpoint:
    """Refuse what is not the config's model, and untie a head that has values of its own.

    `is_changed` says that a step has changed which tensors there are, and `has_config` that the
    result holds the config. A folder that keeps its own config and tensors is taken as it is.
    """
    origin = checkpoint.origin
    is_supplied = origin.config_folder is not None
    is_joined = origin.ways is not None and not origin.is_split
    is_due = is_supplied or (has_config and (is_changed or is_joined))
    if not (is_due or origin.may_lack_ranks):
        return checkpoint
    model, verified = Model(checkpoint), set[str]()
    if checkpoint.config and not by_names:
        # A file of some of the tensors does not claim to be the model.
        needs_all = has_config or checkpoint.has_all_tensors
        verified = _check(model, needs_all) if model.fit else _check_unknown(model, needs_all)
        if is_due and has_config:
            _check_scheme(checkpoint)
    if origin.may_lack_ranks and not _shows_all_ranks(checkpoint, model, verified):
        ways = origin.ways or 1
        raise InvalidValueError(
            f"these files do not record how many ranks there are, and no {CONFIG} shows that they "
            f"are complete; if there are {ways}, give convert or merge --ways {ways}"
        )
    return _with_true_tying(checkpoint, model) if is_due else checkpoint


def _check(model: Model, needs_all: bool) -> set[str]:
    """Refuse a misfit, and return the tensors whose every size the config confirms."""
    assert model.fit
    fit = model.fit
    faults = fit.faults if needs_all else fit.faults - set(fit.missing)
    if faults:
        raise InvalidValueError(_misfit(model, fit, faults))
    return fit.verified


def _misfit(model: Model, fit: Fit, faults: set[str]) -> str:
    words = fit.describe(faults)
    if not faults.isdisjoint(fit.missing):
        if renames := mending_renames(model):
            options = (f"--rename {shlex.quote('='.join(pair))}" for pair in renames.items())
            place = ", before any other --rename" if model.checkpoint.names else ""
            return f"{words}; the names fit with {' '.join(options)}{place}"
        if fit.unused:
            words += f", and it has no place for {brief(next(iter(fit.unused)))}"
    elif faults <= fit.doubled.keys():
        words += "; leave one of them out with --except"
    elif faults.isdisjoint(fit.wrong):
        words += "; give the right config, or leave that out with --except"
    elif all(model.stored[name].dimensions == (0,) for name in fit.wrong):
        words += "; ZeRO-3 keeps the values in the optimiser's files, which zero_to_fp32.py joins"
    elif model.checkpoint.origin.ways:
        words += "; is a rank missing, or was it cut in another way?"
    elif all(is_embedding(name) or is_head(name) for name in fit.wrong):
        words += "; if tokens were added, give a config with that vocab_size, and their tokenizer"
    classes = model.config.get("architectures") or [fit.architecture.name]
    has_own_code = "auto_map" in model.config or classes != [fit.architecture.name]
    return words + ("; for a model with code of its own, add --by-names" if has_own_code else "")


def _check_scheme(checkpoint: Checkpoint) -> None:
    """Refuse codes without scales or a declared scheme, which a loader would take for weights."""
    section = whole_section(checkpoint.quantization, checkpoint.notes)
    method = None if section is None else section.get("quant_method")
    if method is not None and str(method) not in SCHEMES:
        return  # nothing is known of its tensors
    for key, tensor in checkpoint.tensors.items():
        with naming_tensor(key):
            if isinstance(tensor, Quantized) and section is None:
                raise InvalidValueError(
                    f"it is quantised ({tensor.describe(key)}), and {CONFIG} does not say how; "
                    f"give the config of the quantised model, or add --dequantize"
                )
            if isinstance(tensor, Quantized):
                tensor.check_readable(key)
            elif is_fp8_matrix(tensor):
                raise InvalidValueError(
                    f"{missing_scales(key, tensor)}; if it needs none, add --by-names"
                )


def _check_unknown(model: Model, needs_all: bool) -> set[str]:
    """Compare a model of unknown architecture with the weights that lie beside its config."""
    origin = model.checkpoint.origin
    if (beside := weights_beside_config(origin)) is None:
        if origin.config_folder and model.is_described and not kind_of(model.config):
            raise InvalidValueError(
                f"{model.doubt}, and {origin.config_folder} has no weights to compare with; "
                f"--by-names takes the tensors as they are"
            )
        return set()
    own = Model(recognise(beside))
    adapted = {model.checkpoint.name_of(key) for key in model.checkpoint.adapted}
    for name, theirs in own.stored.items():
        ours, subject = model.stored.get(name), f"the model in {origin.config_folder}"
        if ours is None and needs_all:
            words = f"{subject} has a tensor {brief(name)}, and this one does not"
        elif ours and ours.dimensions != theirs.dimensions and name not in adapted:
            words = f"tensor {brief(name)} is {ours}, but {theirs} in {subject}"
        else:
            continue
        raise InvalidValueError(f"{words}; if that is meant, add --by-names")
    return set(own.stored)


def _shows_all_ranks(checkpoint: Checkpoint, model: Model, verified: set[str]) -> bool:
    """Tell whether the config proves that no rank is missing.

    A lost rank takes rows from most of what was cut, or else whole layers. So the config must give
    the number of layers, and confirm most of the elements that were cut.
    """
    tensors = {checkpoint.name_of(key): tensor for key, tensor in checkpoint.tensors.items()}
    cut = {
        name: tensor
        for name, tensor in tensors.items()
        if any(isinstance(node, Joined) and not node.is_replicated for node in tensor.walk())
    }
    sizes = {name: tensor.size for name, tensor in (cut or tensors).items()}
    has_all_layers = not model.fit or None not in model.fit.architecture.counts.values()
    confirmed = sum(sizes[name] for name in verified & sizes.keys())
    return has_all_layers and 2 * confirmed > sum(sizes.values())


def _with_true_tying(checkpoint: Checkpoint, model: Model) -> Checkpoint:
    """Untie a head with values of its own, since servers would use the embedding in its place."""
    for keys in model.tied_keys:
        pair = [checkpoint.tensors[key] for key in keys]
        if (
            len(pair) != 2
            or any(isinstance(one, Quantized) for one in pair)
            or look_alike(pair[0], pair[1])
        ):
            continue
        other = replace(checkpoint, new_config=untied(checkpoint.config))
        # Some families always tie, and their loader then keeps two tensors that differ.
        if (fit := Model(other).fit) and not (fit.missing or fit.ties):
            warn(
                f"the config ties {brief(keys[0])} and {brief(keys[1])}, but each has values of "
                f"its own, so the result's config does not"
            )
            return other
    return checkpoint
