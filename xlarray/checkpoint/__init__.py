"""Operations on whole checkpoints: what the commands call."""

from typing import TYPE_CHECKING

from xlarray.names import lazy_names

_MODULES = {
    "Rule": "models.rules",
    "convert": "commands.convert",
    "diff": "commands.diff",
    "inspect": "commands.inspect",
    "load_sharded": "commands.restore",
    "merge": "commands.merge",
    "save_sharded": "commands.save",
    "split": "commands.split",
}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from xlarray.checkpoint.commands.convert import convert as convert
    from xlarray.checkpoint.commands.diff import diff as diff
    from xlarray.checkpoint.commands.inspect import inspect as inspect
    from xlarray.checkpoint.commands.merge import merge as merge
    from xlarray.checkpoint.commands.restore import load_sharded as load_sharded
    from xlarray.checkpoint.commands.save import save_sharded as save_sharded
    from xlarray.checkpoint.commands.split import split as split
    from xlarray.checkpoint.models.rules import Rule as Rule
else:
    __getattr__, __dir__ = lazy_names(__name__, _MODULES)
