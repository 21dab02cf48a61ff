"""`xlarray demo`: it shows a few commands, and runs them in a temporary folder."""

import contextlib
import shlex
import tempfile
from pathlib import Path

import click

from xlarray.checkpoint.commands.save import save
from xlarray.demo import dump, model, timing

_HEADINGS = "GB/s read + written", "xlarray", "NumPy", "memcpy", "vs NumPy", "with new arrays"


@click.command()
def demo() -> None:
    """Quantise a made-up model, report on a small dump, and time a conversion beside NumPy."""
    click.echo("All files are made up and temporary. A first run also compiles its kernels.")
    weights = model.make_weights()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.chdir(folder),
    ):
        _quantize(weights)
        _report()
        _convert(weights)


def _quantize(weights: model.Weights) -> None:
    count = sum(weight.size for weight in weights.values())
    _heading(f"1. Quantise a Llama of {count / 1e6:.0f} million weights, and judge the result")
    model.save_model(Path("llama"), weights)
    _run("convert llama llama-w4a16 --quantize w4a16")
    _run("diff llama llama-w4a16 --summary", expected_status=1)


def _report() -> None:
    _heading("2. Find what fills memory in XLA's dump of a training step")
    Path("train_step.hlo").write_text(dump.TRAIN_STEP)
    _run("hlo report train_step.hlo")


def _convert(weights: model.Weights) -> None:
    from tabulate import tabulate

    _heading("3. Cast and transpose a checkpoint, beside NumPy")
    save("f32.safetensors", weights)
    _run("convert f32.safetensors bf16.safetensors --type bf16 --transpose '*.mlp.*'")
    timing.check_converted(Path("bf16.safetensors"), weights)
    click.echo("Every bit matches NumPy. The same matrices in memory:\n")

    rows = []
    for job, moved, ours, numpy, memcpy, ours_anew, numpy_anew in timing.time_jobs(weights):
        speeds = (moved / seconds / 1e9 for seconds in (ours, numpy, memcpy))
        rows.append([job, *speeds, f"{numpy / ours:.1f}x", f"{numpy_anew / ours_anew:.1f}x"])
    click.echo(tabulate(rows, _HEADINGS, floatfmt=".1f"))
    click.echo(
        "\nAll write to memory that exists. New arrays also cost NumPy page faults, where xlarray\n"
        "reuses freed results. NumPy has one thread; torch and JAX come closer."
    )


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def _run(arguments: str, expected_status: int = 0) -> None:
    """Show a command and run it, in this process."""
    click.secho(f"\n$ xlarray {arguments}", fg="cyan")
    xlarray = click.get_current_context().find_root().command
    try:
        xlarray.main(shlex.split(arguments), "xlarray", standalone_mode=False)
    except SystemExit as stop:
        if stop.code != expected_status:
            raise
