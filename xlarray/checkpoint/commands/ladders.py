"""A *ladder* is the results of one `convert`: a *rung* for each scheme or size."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from xlarray.checkpoint.checkpoint import Step
from xlarray.checkpoint.output.targets import as_size
from xlarray.checkpoint.steps.policies import Choices
from xlarray.checkpoint.storage import PathLike, as_path
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

_PLACE = "{}"


class Rung(NamedTuple):
    name: str  # as the user wrote it
    path: PathLike
    choices: Choices


def ladder(target: PathLike, choices: Choices, schemes: object, sizes: object) -> list[Rung]:
    named = [(one, choices._replace(quantize=one)) for one in _listed(schemes)]
    named += [(one, choices._replace(target_size=as_size(one, "a size"))) for one in _listed(sizes)]
    if not named:
        return [Rung("", target, choices)]
    as_path(target)
    text, rungs = os.fsdecode(target), dict[str, Rung]()
    if len(named) > 1 and _PLACE not in text:
        raise InvalidValueError(
            f"for {len(named)} results, the name needs a {_PLACE}, as in 'model-{_PLACE}.gguf'"
        )
    for name, own in named:
        if str(name).lower() in rungs:
            raise InvalidValueError(f"{brief(name)} is given twice")
        if os.path.basename(str(name)) != str(name):
            raise InvalidValueError(f"no scheme is named {brief(name)}")
        own = own._replace(is_one_of_several=len(named) > 1)
        rungs[str(name).lower()] = Rung(str(name), text.replace(_PLACE, str(name)), own)
    return list(rungs.values())


def _listed(given: object) -> list[Any]:
    """Take one, several, or text with commas."""
    if isinstance(given, str):
        return [word.strip() for word in given.split(",")]
    if isinstance(given, Iterable) and not isinstance(given, bytes):
        return [word for one in given for word in (_listed(one) if isinstance(one, str) else [one])]
    return [] if given is None else [given]


def merged_plans(rungs: Sequence[Rung], plans: Sequence[Sequence[Step]]) -> list[Step]:
    """Give one step for each tensor, which names the rungs unless all do the same with it."""
    steps = []
    for own in zip(*plans, strict=True):
        names = defaultdict[str, list[str]](list)
        for rung, step in zip(rungs, own, strict=True):
            names[step.action].append(rung.name)
        actions = (f"{' '.join(some)}: {action}" for action, some in names.items())
        steps.append(own[0]._replace(action="; ".join(actions)) if len(names) > 1 else own[0])
    return steps
