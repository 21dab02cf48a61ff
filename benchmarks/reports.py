"""`xlarray hlo report` on a generated training step, and how its time grows with the module.

`python -m benchmarks.reports` prints both.
"""

import time

from xlarray import hlo
from xlarray.hlo.collector import without_cycle_collection
from xlarray.hlo.report.page import page
from xlarray.hlo.report.profile import Profile

from .labels import label

_PER_LAYER = 10


def training_step(count):
    """Each layer keeps an activation for the way back, has a collective, and makes two copies."""
    layers, square = range(1, count // _PER_LAYER + 1), "f32[512,512]"
    product = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    lines = [f"x0 = {square} parameter(0)", "at = s32[] constant(0)"]
    for n in layers:
        lines += [
            f'w{n} = f32[64,512] parameter({n}), metadata={{op_name="weights[{n}]"}}',
            f"all{n} = {square} all-gather(%w{n}), dimensions={{0}}, replica_groups=[1,8]<=[8]",
            f"d{n} = {square} dot(%x{n - 1}, %all{n}), {product}",
            f'x{n} = {square} tanh(%d{n}), metadata={{source_file="f.py" source_line={n % 50}}}',
        ]
    lines.append(f"g{len(layers) + 1} = {square} negate(%x{len(layers)})")
    for n in reversed(layers):
        lines += [
            f"t{n} = {square} transpose(%x{n - 1}), dimensions={{1,0}}",
            f"g{n} = {square} dot(%t{n}, %g{n + 1}), {product}",
            f"s{n} = f32[1,512] slice(%g{n}), slice={{[0:1], [0:512]}}",
            f"n{n} = f32[1,512] negate(%s{n})",
            f"c{n} = f32[64,512] copy(%w{n})",
            f"u{n} = f32[64,512] dynamic-update-slice(%c{n}, %n{n}, %at, %at)",
        ]
    shapes, names = ", ".join("f32[64,512]" for _ in layers), ", ".join(f"%u{n}" for n in layers)
    body = "\n  %".join(lines)
    header = "HloModule step, is_scheduled=true, replica_count=8"
    return f"{header}\nENTRY main {{\n  %{body}\n  ROOT %r = ({shapes}) tuple({names})\n}}\n"


@without_cycle_collection()
def seconds(text):
    start = time.perf_counter()
    page(Profile(hlo.parse(text)))
    return time.perf_counter() - start


def small_and_large():
    texts = training_step(10_000), training_step(100_000)
    rounds = [[seconds(text) for text in texts] for _ in range(3)]
    return [min(times) for times in zip(*rounds, strict=True)]


class Report:
    timeout = 300

    def setup(self):
        self.text = training_step(10_000)

    def time_report(self):
        seconds(self.text)

    def track_growth(self):
        small, large = small_and_large()
        return large / small

    label(time_report, "Report on 10,000 instructions")
    label(track_growth, "Report: growth with size", "time for 100,000 instructions / for 10,000")


if __name__ == "__main__":
    small, large = small_and_large()
    print(
        f"10,000 instructions: {small:.2f} s. Ten times as many: {large / small:.1f} times as long."
    )
