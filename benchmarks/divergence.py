"""What a size budget gains: `python -m benchmarks.divergence CHART MODEL...` draws the chart.

llama-perplexity gives each file's KL divergence from the f32 model. The importance is from the
language reference that comes with Python, and the divergence from another part of that and from
Python's licence. LLAMA_CPP names the prefix in which llama.cpp is installed.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from tabulate import tabulate

from xlarray import checkpoint

MIXES = "IQ2_XXS IQ2_M Q2_K IQ3_XXS IQ3_M Q3_K_M IQ4_XS Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K".split()  # noqa: SIM905
CONTEXT, CHUNKS = 512, 8


class Row(NamedTuple):
    mix: str
    megabytes: float
    usual: float
    budget: float


def run(program, *arguments):
    words = [f"{os.environ['LLAMA_CPP']}/bin/llama-{program}", "-c", CONTEXT, *arguments]
    return subprocess.run([*map(str, words)], capture_output=True, text=True, check=True).stdout


def measure(model, folder):
    source, seen, unseen, importance, logits, tried = (
        folder / name
        for name in ("f32.gguf", "seen", "unseen", "importance.gguf", "logits", "tried.gguf")
    )
    text = "\n".join(topics[name] for name in sorted(topics))
    licence = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text()
    seen.write_text(text[200_000:260_000])
    unseen.write_text(licence[:8_000] + text[:100_000])
    checkpoint.convert(model, source, element_type="f32")
    run("imatrix", "-m", source, "-f", seen, "--chunks", 2 * CHUNKS, "-o", importance)
    base = "--kl-divergence-base", logits
    run("perplexity", "-m", source, "-f", unseen, "--chunks", CHUNKS, *base)

    def divergence(**options):
        checkpoint.convert(model, tried, imatrix=importance, overwrite=True, **options)
        printed = run("perplexity", "-m", tried, *base, "--kl-divergence")
        return float(re.search(r"Mean\s+KLD:\s+([0-9.]+)", printed)[1])

    for mix in MIXES:
        usual, size = divergence(quantize=mix), tried.stat().st_size
        yield Row(mix, size / 1e6, usual, divergence(target_size=size))


def draw(models, path):
    # asv imports every module here, also where it has installed only the library.
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5 * len(models)), layout="constrained")
    for number, (name, rows) in enumerate(models.items(), 1):
        axes = figure.add_subplot(len(models), 1, number, title=name, yscale="log")
        _, sizes, usual, budget = zip(*sorted(rows, key=lambda row: row.megabytes), strict=True)
        axes.plot(sizes, usual, "s", color="#c25e14", label="the usual mixes")
        axes.plot(sizes, budget, "o-", color="#0b5fa5", label="--target-size")
        for row in rows:
            is_crowded = any(
                0 < other.megabytes - row.megabytes < 3 and 0.87 < other.usual / row.usual < 1.15
                for other in rows
            )
            offset, side = ((-6, -2), "right") if is_crowded else ((6, 0), "left")
            place = row.megabytes, row.usual
            axes.annotate(row.mix, place, offset, textcoords="offset points", ha=side, fontsize=8)
        axes.set(xlabel="size in MB", ylabel="KL divergence from f32; less is better")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "xlarray"}):
        figure.savefig(path, metadata={"Date": None})


def main(chart, *sources):
    warnings.simplefilter("ignore")
    models = {}
    for source in sources:
        with tempfile.TemporaryDirectory() as folder:
            models[Path(source).name] = rows = list(measure(source, Path(folder)))
        table = [(*row, row.budget / row.usual) for row in rows]
        headings = "mix", "MB", "its KL", "the budget's", "ratio"
        formats = "", ".1f", ".4f", ".4f", ".2f"
        print(source, tabulate(table, headings, "github", floatfmt=formats), sep="\n")
    draw(models, chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
