"""A *ladder* is the results of one `convert`: a *rung* for each scheme or size."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from xlarray.checkpoint.checkpoint import Step
from xlarray.checkpoint.output.targets import as_size
from xlarray.checkpoint.steps.policies import Choices
from xlarray.errors import InvalidValueError
from xlarray.naming import naming, naming_file
from xlarray.paths import PathLike, as_path
from xlarray.shape.arguments import brief

_PLACE = "{}"
_THOUSANDS = re.compile(r"(?<=[0-9]),(?=[0-9]{3}(,|$))")  # as in a dry run's count of bytes


class Rung(NamedTuple):
    name: str  # as the user wrote it
    path: PathLike
    choices: Choices
    is_typed: bool  # whether the path is the target as it was given


def ladder(target: PathLike, choices: Choices, schemes: object, sizes: object) -> list[Rung]:
    named = [(one, choices._replace(quantize=one)) for one in _listed(schemes)]
    sizes = [_THOUSANDS.sub("", one) if isinstance(one, str) else one for one in _several(sizes)]
    named += [(one, choices._replace(target_size=as_size(one, "a size"))) for one in _listed(sizes)]
    if not named:
        return [Rung("", target, choices, is_typed=True)]
    as_path(target)  # which refuses what is no path
    text, rungs = os.fsdecode(target), dict[str, Rung]()
    if len(named) > 1 and _PLACE not in text:
        raise InvalidValueError(
            f"for {len(named)} results, the name needs a {_PLACE}, as in 'model-{_PLACE}.gguf'"
        )
    for given, own in named:
        name = str(given)
        if name.lower() in rungs:
            raise InvalidValueError(f"{brief(given)} is given twice")
        if os.path.basename(name) != name:
            raise InvalidValueError(f"no scheme is named {brief(given)}")
        own = own._replace(is_one_of_several=len(named) > 1)
        path = text.replace(_PLACE, name)
        rungs[name.lower()] = Rung(name, path, own, is_typed=path == text)
    return list(rungs.values())


def _several(given: object) -> list[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        return list(given)
    return [] if given is None else [given]


def _listed(given: object) -> list[Any]:
    """Return the items of one value, an iterable, or text with commas."""
    words = []
    for one in _several(given):
        words += [word.strip() for word in one.split(",")] if isinstance(one, str) else [one]
    return words


@contextlib.contextmanager
def folders_for(rungs: Sequence[Rung], target: PathLike) -> Iterator[None]:
    """Make the folders whose names the pattern gives, and remove those that stay empty."""

    def remove(folder: Path) -> None:
        with contextlib.suppress(OSError):
            folder.rmdir()

    count = sum(_PLACE in str(folder) for folder in as_path(target).parents)  # the innermost ones
    with contextlib.ExitStack() as stack:
        for rung in (one for one in rungs if not one.is_typed):
            for folder in reversed(as_path(rung.path).parents[:count]):
                with naming_file(folder), contextlib.suppress(FileExistsError):
                    folder.mkdir()
                    stack.callback(remove, folder)
        yield


def naming_rung(rung: Rung) -> contextlib.AbstractContextManager[object]:
    return naming(rung.name) if rung.choices.is_one_of_several else contextlib.nullcontext()


def merged_plans(rungs: Sequence[Rung], plans: Sequence[Sequence[Step]]) -> list[Step]:
    """Return one step for each tensor. Where the rungs' actions differ, it names the rungs."""
    steps = []
    for own in zip(*plans, strict=True):
        names = defaultdict[str, list[str]](list)
        for rung, step in zip(rungs, own, strict=True):
            names[step.action].append(rung.name)
        actions = (f"{' '.join(some)}: {action}" for action, some in names.items())
        steps.append(own[0]._replace(action="; ".join(actions)) if len(names) > 1 else own[0])
    return steps
