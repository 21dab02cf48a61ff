"""Operations on whole checkpoints: what the commands call."""

from xlarray.checkpoint.commands.convert import convert
from xlarray.checkpoint.commands.diff import diff
from xlarray.checkpoint.commands.inspect import inspect
from xlarray.checkpoint.commands.load_sharded import load_sharded
from xlarray.checkpoint.commands.merge import merge
from xlarray.checkpoint.commands.save_sharded import save_sharded
from xlarray.checkpoint.commands.split import split
from xlarray.checkpoint.models.rules import Rule

__all__ = ["Rule", "convert", "diff", "inspect", "load_sharded", "merge", "save_sharded", "split"]
