"""Print the tables of docs/performance.md: `python -m benchmarks.table [OPTIONS] [WORD ...]`."""

import click
from tabulate import tabulate

from . import calls, chains, measure
from .cases import BOARD, SWEEP
from .chart import draw

HEADINGS = "case", "ms", "of memcpy", *measure.PEERS, "default malloc", "first call"
CHAIN_HEADINGS = "job", "ms", "of memcpy", *chains.PEERS
CALL_HEADINGS = "8 x 8", "µs", "the library's µs", "speed-up"
IN_CACHE = [name for name in SWEEP if name.endswith("bf16 cache")]


def times(ratio):
    return f"{ratio:.1f}x" if ratio >= 0.95 else f"{ratio:.2f}x"


def row(name, seconds, faulting):
    """Each peer's time over ours, and then the fastest one's where malloc has its defaults."""
    ours, fastest = seconds["ours"], measure.fastest_peer(faulting)
    peers = [times(seconds[peer] / ours) if peer in seconds else "" for peer in measure.PEERS]
    defaults = [
        times(fastest / faulting[way]) if fastest and way in faulting else ""
        for way in ("ours", "fresh")
    ]
    share = "" if name.endswith("cache") else f"{seconds['memcpy'] / ours:.0%}"
    return name, f"{ours * 1e3:.3g}", share, *peers, *defaults


def call_row(name):
    ours, theirs = measure.race_call(name).values()
    return name, f"{ours * 1e6:.2f}", f"{theirs * 1e6:.2f}", times(theirs / ours)


def chain_row(name, seconds):
    ours = seconds["ours"]
    peers = [times(seconds[peer] / ours) if peer in seconds else "" for peer in chains.PEERS]
    return name, f"{ours * 1e3:.3g}", f"{seconds['memcpy'] / ours:.0%}", *peers


@click.command()
@click.argument("words", nargs=-1)
@click.option("--chart", type=click.Path(), help="Also draw the measurements, into this SVG file.")
@click.option("--chains", "wants_chains", is_flag=True, help="Measure the jobs on lazy arrays.")
@click.option("--calls", "wants_calls", is_flag=True, help="Measure the small calls.")
def main(words, chart, wants_chains, wants_calls):
    """Measure the large cases and a few in cache, or all cases whose names have these WORDS."""

    def chosen(names):
        return [name for name in names if all(word in name for word in words)]

    def show(rows, headings):
        print(tabulate(rows, headings, "github", disable_numparse=True))

    if chart and (wants_chains or wants_calls):
        raise click.UsageError("only the operations have a chart")
    if wants_chains:
        races = measure.races(measure.race_chain, chosen(chains.CHAINS))
        show(map(chain_row, races, races.values()), CHAIN_HEADINGS)
    if wants_calls:
        show(map(call_row, chosen(calls.CALLS)), CALL_HEADINGS)
    if not (wants_chains or wants_calls):
        names = chosen(BOARD | SWEEP) if words else [*BOARD, *IN_CACHE]
        faulting = measure.races(measure.race_case, names, keeps_pages=False)
        races = measure.races(measure.race_case, names)
        show((row(name, races[name], faulting[name]) for name in names), HEADINGS)
        if chart:
            draw(races, chart)


if __name__ == "__main__":
    main()
