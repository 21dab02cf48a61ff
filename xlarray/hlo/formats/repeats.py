"""This is the parser's fast path for the lines of a dump.

Nearly every line that XLA prints is like an earlier one but for its names and its metadata. The
parser reads the first of each kind in full, and the others are copied from that one. Any other
line, and any fault, is left to the parser.
"""

import re
from collections.abc import Mapping

from xlarray.hlo.ir import Computation, Instruction

PRINTED_NAME = r"[A-Za-z_][A-Za-z0-9_.\-]*+"
PRINTED_LINE = re.compile(
    rf"(?P<root>ROOT )?+%(?P<name>{PRINTED_NAME}) = "
    r"(?P<shape>[a-z][a-z0-9]*+\[[0-9,]*+\](?:\{[0-9:][^{}\n]*+\})?+) "
    r"(?=parameter\([0-9]{1,9}+\)|constant\(|(?!parameter\()[a-z0-9-]++\([%)])"
    r"(?P<opcode>[a-z][a-z0-9-]*+)\((?P<inside>[^()\n]*+)\)"
    r'(?P<first>(?:[^,\n"/]++|,(?! calls=%| to_apply=%| metadata=\{))*+)'
    rf"(?:, (?P<key>calls|to_apply)=%(?P<callee>{PRINTED_NAME}))?+"
    r"(?P<second>(?:[^,\n]++|,(?! metadata=\{))*+)"
    r'(?:, metadata=(?P<metadata>\{(?:[\w =]++|"(?:[^"\\\n]++|\\.)*+")*+\}))?+'
    r"(?P<third>[^\n]*+)\n\s*+(?=[%}]|ROOT %)"
)
_VARYING = [PRINTED_LINE.groupindex[n] for n in ("name", "inside", "key", "callee", "metadata")]
_FIXED = [
    PRINTED_LINE.groupindex[n] for n in ("shape", "opcode", "first", "key", "second", "third")
]
_INDEX_COMMENT = re.compile(r"(?<=, )/\*index=[0-9]++\*/")


class RepeatedLines:
    def __init__(self, computations: Mapping[str, Computation]) -> None:
        self._computations = computations
        self._models: dict[tuple[object, ...], Instruction] = {}

    def note(self, line: re.Match[str], op: Instruction) -> None:
        """Keep an instruction as a model, if the pattern has found all that may vary in it."""
        has_its_metadata = op.attributes.get("metadata") == line["metadata"]
        has_its_callee = list(op.callees) == ([line["key"]] if line["key"] else [])
        is_plain = "control-predecessors" not in op.attributes and line[0].count("metadata=") < 2
        if has_its_metadata and has_its_callee and is_plain:
            self._models[_likeness(line)] = op

    def read(self, line: re.Match[str], scope: dict[str, Instruction]) -> Instruction | None:
        """Make a line's instruction and add it to the scope, if there is a model for it."""
        name, inside, key, callee, metadata = line.group(*_VARYING)
        if not (model := self._models.get(_likeness(line))) or name in scope:
            return None
        op = object.__new__(Instruction)  # `replace` is too slow for every line
        fields = vars(op)
        fields.update(vars(model))
        fields["name"] = name
        try:
            if model.operands:
                names = _INDEX_COMMENT.sub("", inside) if "*" in inside else inside
                fields["operands"] = tuple([scope[each] for each in names[1:].split(", %")])
            elif model.opcode == "parameter":
                fields["payload"] = str(int(inside))
            if metadata and metadata != model.attributes["metadata"]:
                fields["attributes"] = {**model.attributes, "metadata": metadata}
            if key:
                fields["callees"] = {key: (self._computations[callee],)}
                fields["attributes"] = {**op.attributes, key: f"%{callee}"}
        except KeyError:
            return None
        scope[name] = op
        return op


def _likeness(line: re.Match[str]) -> tuple[object, ...]:
    inside = line["inside"]
    values = inside if line["opcode"] == "constant" else not inside
    return line.group(*_FIXED), values, not line["metadata"]
