"""Regenerate both tables of model families: `make families`. It takes a quarter of an hour."""

import collections
import contextlib
import copy
import json
import multiprocessing
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import transformers

from xlarray.checkpoint.models import architectures as product

from . import architectures, checking, patching, reading, roles
from .building import build, default_config
from .configs import config_row

FOLDER = Path(product.__file__).parent


def traced(config_kind: type) -> dict[str, Any]:
    """Return the rows of a config's architectures and of those within them, with real samples."""
    configs, names, rows, samples = {}, {}, {}, {}
    for kind in dict.fromkeys(k for kinds in TASKS[config_kind].values() for k in kinds):
        with _or_left_out(kind):
            configs[kind] = default_config(config_kind)
            with contextlib.suppress(Exception):  # a trace may succeed all the same
                configs[kind] = copy.deepcopy(build(kind, configs[kind]).config)
    public = {kind for own in TASKS.values() for kinds in own.values() for kind in kinds}
    patching.MOUNTED.clear()
    with patching.instrumented():
        done: set[type] = set()
        while todo := [kind for kind in configs if kind not in done]:
            for kind in todo:
                done.add(kind)
                with _or_left_out(kind):
                    name = _row_name(kind, configs[kind])
                    rows[name], names[kind] = architectures.row_of(kind, configs[kind]), name
            for kind, config in patching.MOUNTED.items():
                if kind not in public or type(config) is not kind.config_class:
                    configs.setdefault(kind, config)
    for kind, name in names.items():
        count = 4 if "each(" in json.dumps(rows[name]) else 1
        samples[name] = list(checking.samples(kind, configs[kind], count))
    return {"rows": rows, "samples": samples, "keys": dict(reading.KEYS)}


def _row_name(kind: Any, config: Any) -> str:
    """Name an architecture's row. A family that borrows another's class has its own row for it."""
    is_own = type(config) is kind.config_class
    return kind.__name__ if is_own else f"{kind.__name__} of {type(config).__name__}"


@contextlib.contextmanager
def _or_left_out(kind: type) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"left out {kind.__name__}: {error!r:.100}", file=sys.stderr)


def make_table(results: Iterable[dict[str, Any]], write: Callable[[Any], None]) -> None:
    """Assemble the table, and make unknown whatever differs from the real samples.

    `write` hands the table to the product, so that the product's reading of it is checked.
    """
    rows, samples, keys = {}, {}, collections.defaultdict(set)
    for result in results:
        rows |= result["rows"]
        samples |= result["samples"]
        for kind, own in result["keys"].items():
            keys[kind] |= own
    used = set(re.findall(r"\w+", json.dumps(rows)))
    for kind in TASKS:
        keys.setdefault(kind, set())
    configs = {}
    for kind, own in keys.items():
        with _or_left_out(kind):
            configs[kind.__name__] = config_row(kind, own & used)
    for within_mounts in False, False, True, True:
        write(architectures.assemble(rows, configs))
        for name in rows:
            found = [(sample, set(checking.differences(name, sample))) for sample in samples[name]]
            samples[name] = [sample for sample, differences in found if differences]
            for path, sizes in sorted(set().union(*(own for _, own in found)), key=repr):
                checking.give_up(rows[name]["tensors"], path, sizes, within_mounts)
    write(architectures.shared(architectures.assemble(rows, configs)))


def write(table: Any) -> None:
    (FOLDER / "architectures.json").write_text("\n".join(architectures.table_lines(table)) + "\n")
    product.table.cache_clear()


warnings.simplefilter("ignore")
transformers.logging.set_verbosity(transformers.logging.CRITICAL)
TASKS = architectures.tasks_by_config()

if __name__ == "__main__":
    lines = roles.table_lines(roles.make_table(roles.classes_by_family()))
    (FOLDER / "families.json").write_text("\n".join(lines) + "\n")
    with multiprocessing.get_context("fork").Pool() as pool:
        make_table(pool.imap(traced, TASKS), write)
