"""Reading HLO, assigning layouts and explaining them, on large generated modules.

`python -m benchmarks.layouts` prints the time to parse and assign each kind.
"""

import functools
import itertools
import math
import random
import time

from xlarray import hlo

from .labels import label, over_peer

CONSTRAINTS = [hlo.RowMajor()]
_METADATA = 'metadata={op_name="jit(step)/layer" source_file="model.py" source_line=12}'


def _attention(count):
    """Blocks of a transformer, whose dots part the module into many small problems."""
    flat, split, heads = "bf16[8,64,96]", "bf16[8,64,4,24]", "bf16[8,4,64,24]"
    project = "lhs_contracting_dims={2}, rhs_contracting_dims={0}"
    batched = "lhs_batch_dims={0,1}, rhs_batch_dims={0,1}, lhs_contracting_dims={3}"
    lines = [f"x0 = {flat} parameter(0)", "w = bf16[96,96]{0,1} parameter(1)"]
    for n in itertools.count(1):
        for part in "qkv":
            lines += [
                f"{part}a{n} = {flat} dot(x{n - 1}, w), {project}",
                f"{part}b{n} = {split} reshape({part}a{n})",
                f"{part}{n} = {heads} transpose({part}b{n}), dimensions={{0,2,1,3}}",
            ]
        lines += [
            f"qk{n} = bf16[8,4,64,64] dot(q{n}, k{n}), {batched}, rhs_contracting_dims={{3}}",
            f"e{n} = bf16[8,4,64,64] exponential(qk{n})",
            f"o{n} = {heads} dot(e{n}, v{n}), {batched}, rhs_contracting_dims={{2}}",
            f"t{n} = {split} transpose(o{n}), dimensions={{0,2,1,3}}",
            f"r{n} = {flat} reshape(t{n})",
            f"x{n} = {flat} add(x{n - 1}, r{n})",
        ]
        if len(lines) >= count:
            return lines


def _tangle(count):
    """Sums and transposes of recent values: one problem as large as the module."""
    rng, cube = random.Random(0), "f32[8,8,8]"
    orders = [",".join(map(str, order)) for order in itertools.permutations(range(3))]
    lines = [f"v{n} = {cube}{{{order}}} parameter({n})" for n, order in enumerate(orders)]
    for n in range(len(lines), count):
        other = rng.randrange(max(n - 20, 0), n)
        choices = {
            f"add(v{n - 1}, v{other})": 12,
            f"transpose(v{other}), dimensions={{{rng.choice(orders)}}}": 7,
            f'custom-call(v{other}), custom_call_target="kernel"': 1,
        }
        lines.append(f"v{n} = {cube} {rng.choices(list(choices), choices.values())[0]}")
    return lines


def _fan(count):
    """One buffer with as many users as the module has instructions, and a tuple as wide."""
    lines = ["x = f32[16,16]{0,1} parameter(0)"]
    for n in range(1, count):
        operation = "negate(x)" if n % 2 else "transpose(x), dimensions={1,0}"
        lines.append(f"v{n} = f32[16,16] {operation}")
    shapes, names = ", ".join(["f32[16,16]"] * (count - 1)), (f"v{n}" for n in range(1, count))
    return [*lines, f"all = ({shapes}) tuple({', '.join(names)})"]


PROGRAMS = {"attention": _attention, "tangle": _tangle, "fan": _fan}


@functools.cache
def module_text(program, count):
    lines = (f"  {line}, {_METADATA}\n" for line in PROGRAMS[program](count))
    return f"HloModule {program}\nENTRY main {{\n{''.join(lines)}}}\n"


def _seconds(call, rounds=3):
    best = math.inf
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - start)
    return best


def _parse_and_assign(text):
    return hlo.assign_layouts(hlo.parse(text), CONSTRAINTS)


class Layouts:
    """A module of 10,000 instructions."""

    params = (list(PROGRAMS),)
    param_names = ("program",)
    timeout = 600

    def setup(self, program):
        self.text = module_text(program, 10_000)

    def track_parse_and_assign(self, program):
        return _seconds(lambda: _parse_and_assign(self.text))

    def track_explain(self, program):
        module = _parse_and_assign(self.text)
        return _seconds(lambda: str(hlo.explain(module)))

    def track_ten_times_the_size(self, program):
        """The time to parse and assign 100,000 instructions, over that for 10,000."""
        large = module_text(program, 100_000)
        return _seconds(lambda: _parse_and_assign(large)) / self.track_parse_and_assign(program)

    def track_bytes_over_propagate(self, program):
        module = hlo.parse(self.text)
        ours, theirs = (
            hlo.explain(hlo.assign_layouts(module, CONSTRAINTS, strategy=strategy)).moved_bytes
            for strategy in ("minimize", "propagate")
        )
        return ours / theirs

    label(track_parse_and_assign, "Parse HLO and assign layouts")
    label(track_explain, "Explain layouts")
    label(
        track_ten_times_the_size,
        "Assign layouts: growth with size",
        "time for 100,000 instructions / for 10,000",
    )
    label(
        track_bytes_over_propagate,
        "Assign layouts: bytes left to copy",
        "bytes with minimize / with propagate",
    )


class Parsing:
    def setup(self):
        try:
            from jaxlib import _hlo
        except ImportError:
            raise NotImplementedError("jaxlib is not installed") from None
        self.text, self.xla = module_text("attention", 10_000), _hlo.hlo_module_from_text

    def track_over_xla(self):
        return _seconds(lambda: hlo.parse(self.text)) / _seconds(lambda: self.xla(self.text))

    label(track_over_xla, "Parse HLO, beside XLA", over_peer("XLA's parser"))


if __name__ == "__main__":
    layouts = Layouts()
    for program in PROGRAMS:
        layouts.setup(program)
        seconds = layouts.track_parse_and_assign(program)
        growth = layouts.track_ten_times_the_size(program)
        print(f"{program}: {seconds:.2f} s. Ten times as many: {growth:.1f} times as long.")
