"""What a row of the table of schemes gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.tensors.base import Tensor
from xlarray.checkpoint.tensors.quantized import Quantized

SECTION = "quantization_config"  # in config.json or, for a file on its own, in its metadata

Section: TypeAlias = Mapping[str, Any]


class Options(NamedTuple):
    """What the user chose. A scheme has a default for each."""

    block: tuple[int, int] | None = None
    scale_format: str | None = None


class Scheme(ABC):
    """How quantised weights lie in a checkpoint's tensors, and how its config declares them."""

    @abstractmethod
    def may_be_in(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether it is worth looking for a config beside a file with these tensors."""

    @abstractmethod
    def find(
        self, tensors: Mapping[str, Tensor], section: Section | None, options: Options
    ) -> tuple[dict[str, Quantized], Section | None]:
        """The weights by the keys of their codes, and the section as the options amend it."""

    @abstractmethod
    def check_options(self, checkpoint: Checkpoint, options: Options) -> None:
        """Refuse options that contradict the weights that were found."""

    @abstractmethod
    def check_readable(self, checkpoint: Checkpoint) -> None:
        """Refuse unless dequantising its weights would leave no codes behind."""

    @abstractmethod
    def is_codes(self, tensor: Tensor) -> bool:
        """Whether it is quantised, given that the section says that some tensors are."""

    @abstractmethod
    def quantize(
        self, checkpoint: Checkpoint, keys: Collection[str], options: Options
    ) -> Checkpoint:
        """With these weights quantised, and a section that says so."""

    @abstractmethod
    def renamed(self, section: Section, names: Mapping[str, str]) -> Section:
        """The section after weights have got these new names."""

    @abstractmethod
    def final_section(self, checkpoint: Checkpoint) -> Section | None:
        """One that is true of the weights after all steps."""
