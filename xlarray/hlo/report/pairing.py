"""Pair the modules of two dump folders that are the same program.

Numbers shift from run to run, and the largest module may be an initialisation that never changes.
So modules are paired by name, and every program that is more than a helper is compared.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from xlarray.hlo.formats.dump_files import dump_file
from xlarray.hlo.formats.dumps import Dump, DumpedModule
from xlarray.hlo.report.profile import Profile
from xlarray.naming import naming

# A helper needs less than both of these.
_HELPER_BYTES, _HELPER_SHARE = 1 << 20, 0.01
_WAY_ON = "choose one program with --module, or give the two files to compare"


class Pairing(NamedTuple):
    pairs: list[tuple[DumpedModule, DumpedModule]]
    """The first pair is the main program, which the report always shows."""
    doubts: list[str]
    """Each is a reason why these pairs cannot show that nothing has changed."""


def profile_of(module: DumpedModule) -> Profile:
    profile = Profile(module.analysis(), module.path(), module.recorded_bytes())
    module.forget()
    return profile


def pair_dumps(before: Dump, after: Dump) -> Pairing:
    largest = before.largest(), after.largest()
    olds, news = _by_name(before), _by_name(after)
    if not olds.keys() & news.keys():
        return Pairing([largest], [_different(largest[0].name, largest[1].name)])
    if len(before.modules) == len(after.modules) == 1:
        return Pairing([largest], [])

    least = min(_HELPER_BYTES, _HELPER_SHARE * max(each.needed_bytes for each in largest))
    ranked = *largest, *before.by_bound(before.modules), *after.by_bound(after.modules)
    found = Pairing([], [])
    for name in dict.fromkeys(module.name for module in ranked):
        old, new = olds.get(name, []), news.get(name, [])
        is_main = any(module.name == name for module in largest)
        if found.pairs and not is_main and _are_copies(old, new):
            continue
        if not is_main and all(_is_below(module, least) for module in (*old, *new)):
            continue
        old, new = _variants(before, old, least), _variants(after, new, least)
        if len(old) == len(new):
            found.pairs.extend(zip(old, new, strict=True))
            continue
        # Where A has one form of a program, each of B's is compared with that.
        compared = new if len(old) == 1 else new[:1]
        found.pairs.extend(itertools.product(old[:1], compared))
        if doubt := _unpaired(name, old, new):
            found.doubts.append(doubt)
    return found if found.pairs else Pairing([largest], found.doubts)


def counterpart(dump: Dump, other: Profile, is_before: bool) -> tuple[DumpedModule, list[str]]:
    """Find a folder's module that is the same program as a lone one, with any doubts about that."""
    names = {other.module.name}
    if other.path and (file := dump_file(other.path)):
        names.add(file.name)
    if not (named := [module for module in dump.modules if module.name in names]):
        largest = dump.largest()
        is_same = largest.analysis().module.name in names
        return largest, [] if is_same else [_different(largest.name, other.module.name)]
    largest, *smaller = _variants(dump, named, 0)
    return largest, [_several(largest.name)] if smaller and is_before else []


def _by_name(dump: Dump) -> dict[str, list[DumpedModule]]:
    found = defaultdict(list)
    for module in dump.modules:
        found[module.name].append(module)
    return dict(found)


def _are_copies(old: Sequence[DumpedModule], new: Sequence[DumpedModule]) -> bool:
    return len(old) == len(new) and all(map(DumpedModule.is_copy_of, old, new))


def _is_below(module: DumpedModule, least: float) -> bool:
    return module.most_bytes < least or module.needed_bytes < least


def _variants(dump: Dump, modules: Sequence[DumpedModule], least: float) -> list[DumpedModule]:
    """Keep one module for each set of figures, largest first. Only the first may be a helper."""
    if len(modules) < 2:
        return list(modules)
    largest = dump.largest(modules)
    by_figures: dict[tuple[int, ...], DumpedModule] = {}
    previous = None
    for module in modules:
        is_new = previous is None or not module.is_copy_of(previous)
        if module is largest or (is_new and not _is_below(module, least)):
            by_figures.setdefault(_figures(module), module)
        previous = module
    return [by_figures[figures] for figures in sorted(by_figures, reverse=True)]


def _figures(module: DumpedModule) -> tuple[int, ...]:
    with naming(module.path()):
        return module.needed_bytes, *profile_of(module).totals.values()


def _unpaired(name: str, old: list[DumpedModule], new: list[DumpedModule]) -> str | None:
    if not (old and new):
        return f"only {'A' if old else 'B'} has {name}, so it was compared with nothing; {_WAY_ON}"
    is_known = len(old) == 1 or set(map(_figures, new)) <= set(map(_figures, old))
    return None if is_known else _several(name)


def _different(one: str, other: str) -> str:
    return f"{one} and {other} are different programs; to compare them, give their two files"


def _several(name: str) -> str:
    return (
        f"A has {name} in several sizes, and it is unknown which is B's; "
        f"dump each run into a new folder, or give the two files to compare"
    )
