"""Print the tables of docs/performance.md: `python -m benchmarks.table [--chains] [WORD ...]`."""

import click
from tabulate import tabulate

from . import chains, measure
from .cases import BOARD, CASES, SWEEP
from .chart import draw

HEADINGS = "case", "ms", "of memcpy", *measure.PEERS, "fresh"
CHAIN_HEADINGS = "job", "ms", "of memcpy", *chains.PEERS
SMALL = [name for name in SWEEP if " bf16 " in name and not name.endswith("memory")]


def times(ratio):
    return f"{ratio:.1f}x" if ratio >= 0.05 else "<0.1x"


def row(name, seconds):
    """Each peer's time over ours, and the fastest one's over ours on fresh memory."""
    ours = seconds["ours"]
    peers = [times(seconds[peer] / ours) if peer in seconds else "" for peer in measure.PEERS]
    fastest = measure.fastest_peer(seconds)
    fresh = times(fastest / seconds["fresh"]) if fastest and "fresh" in seconds else ""
    share = "" if name.endswith("tiny") else f"{seconds['memcpy'] / ours:.0%}"
    return name, f"{ours * 1e3:.3g}", share, *peers, fresh


def chain_row(name):
    seconds = measure.race_chain(chains.trial_of(name))
    ours = seconds["ours"]
    peers = [times(seconds[peer] / ours) if peer in seconds else "" for peer in chains.PEERS]
    return name, f"{ours * 1e3:.3g}", f"{seconds['memcpy'] / ours:.0%}", *peers


@click.command()
@click.argument("words", nargs=-1)
@click.option("--chart", type=click.Path(), help="Also draw the measurements, into this SVG file.")
@click.option("--chains", "wants_chains", is_flag=True, help="Measure the jobs on lazy arrays.")
def main(words, chart, wants_chains):
    """Measure the large cases and a few small ones, or all cases whose names have these WORDS."""
    if wants_chains:
        if chart:
            raise click.UsageError("--chains has no chart")
        rows = [chain_row(name) for name in chains.CHAINS if all(word in name for word in words)]
        print(tabulate(rows, CHAIN_HEADINGS, "github", disable_numparse=True))
        return
    names = [name for name in BOARD | SWEEP if all(word in name for word in words)]
    races = {name: measure.race(CASES[name]) for name in (names if words else [*BOARD, *SMALL])}
    print(tabulate(map(row, races, races.values()), HEADINGS, "github", disable_numparse=True))
    if chart:
        draw(races, chart)


if __name__ == "__main__":
    main()
