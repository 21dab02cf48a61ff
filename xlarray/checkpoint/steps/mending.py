"""Finding the renames with which a checkpoint's tensors would fit its config."""

import glob
import itertools
import operator
from collections.abc import Iterator, Mapping

from xlarray.checkpoint.models.fit import Fit
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.steps.globs import renamed

_MOST_RENAMES = 8


def mending_renames(model: Model) -> dict[str, str]:
    """Return globs and new names for `--rename`, or nothing unless they mend every fault."""
    assert model.fit
    checkpoint, fit, renames = model.checkpoint, model.fit, dict[str, str]()
    names = {key: checkpoint.name_of(key) for key in checkpoint.tensors}

    def attempt(renames: Mapping[str, str]) -> tuple[dict[str, str], Fit]:
        new = names | renamed(names, renames)
        tensors = {name: model.stored[names[key]] for key, name in new.items()}
        return new, Fit(fit.architecture.row, model.config, tensors)

    current = names
    while fit.missing and len(renames) < _MOST_RENAMES:
        wanted = fit.missing[0]
        unused = {key: model.stored[names[key]] for key in names if current[key] in fit.unused}
        sizes = fit.architecture.parameters.get(wanted)
        alike = [key for key, stored in unused.items() if stored.dimensions == sizes]
        for old, new in _candidates(alike or list(unused), wanted):
            trial = {old: new} | {own: name for own, name in renames.items() if own != old}
            found, better = attempt(trial)
            is_distinct = len(set(found.values())) == len(found)
            if is_distinct and len(better.routes) > len(fit.routes) and not better.wrong:
                renames, current, fit = trial, found, better
                break
        else:
            break
    return {} if fit.faults else renames


def _candidates(keys: list[str], wanted: str) -> Iterator[tuple[str, str]]:
    """Give the broadest renames first, of the keys that are most like the wanted name."""
    goal = wanted.split(".")

    def common(key: str) -> tuple[int, int]:
        words = key.split(".")
        end = _shared(words[::-1], goal[::-1])
        start = _shared(words[: len(words) - end], goal[: len(goal) - end])
        return start, end

    # Only the name of its module tells a tensor from a neighbour of the same dimensions.
    alike = [key for key in keys if common(key)[1] > 1]
    most = max((common(key) for key in keys), default=None)
    nearest = [key for key in keys if common(key) == most]
    alike = alike or (nearest if len(nearest) == 1 else [])
    for key in sorted(alike, key=lambda key: -sum(common(key)))[:2]:
        (start, end), words = common(key), glob.escape(key).split(".")
        head = ["*"] if start else []
        tail = ["*"] if end else []
        old, new = words[start : len(words) - end], goal[start : len(goal) - end]
        if old or not start:
            yield ".".join([*head, *old, *tail]), ".".join([*head, *new, *tail])
        if start:
            yield ".".join([*words[:start], *old, *tail]), ".".join([*goal[:start], *new, *tail])
        yield glob.escape(key), wanted


def _shared(first: list[str], second: list[str]) -> int:
    """Count the words with which both start."""
    return len(list(itertools.takewhile(bool, map(operator.eq, first, second))))
