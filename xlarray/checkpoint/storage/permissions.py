"""Permissions say who may use a source. Nobody else may use a result that is made of it."""

from __future__ import annotations

import os
import stat
import sys
from pathlib import Path
from typing import NamedTuple

_ALL = 0o777


class Permissions(NamedTuple):
    mode: int = _ALL
    group: int | None = None  # set only if the group may read, and others may not

    @classmethod
    def of(cls, status: os.stat_result) -> Permissions:
        is_for_group = status.st_mode & (stat.S_IRGRP | stat.S_IROTH) == stat.S_IRGRP
        return cls(status.st_mode & _ALL, status.st_gid if is_for_group else None)

    def __and__(self, other: Permissions) -> Permissions:
        group = other.group if self.group is None else self.group
        return Permissions(self.mode_for(group) & other.mode_for(group), group)

    def mode_for(self, group: int | None) -> int:
        """Give the widest mode for a file of this group. Its owner may do anything."""
        mode = self.mode if self.group in (None, group) else self.mode & ~stat.S_IRWXG
        return mode | stat.S_IRWXU

    def mode_in(self, folder: Path) -> int:
        """Give the widest mode for a new file in this folder."""
        if self.group is None:
            return self.mode_for(None)
        status = folder.stat()
        if sys.platform == "linux" and not status.st_mode & stat.S_ISGID:
            return self.mode_for(os.getegid())
        return self.mode_for(status.st_gid)


PUBLIC, PRIVATE = Permissions(), Permissions(0)
