"""The names by which stored pickles of an HloSharding find its parts."""

from xlarray.shape.sharding.forms import Leaf, Members, ShardGroup
from xlarray.shape.sharding.forms import ShardingKind as Kind

__all__ = ["Kind", "Leaf", "Members", "ShardGroup"]
