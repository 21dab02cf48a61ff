"""`xlarray demo` shows a few commands, and runs them in a temporary folder."""

import contextlib
import inspect
import shlex
import tempfile
from pathlib import Path

import click

from xlarray.demo import dump, model, timing

_HEADINGS = "GB/s read + written", "xlarray", "NumPy", "memcpy", "vs NumPy"


@click.command()
def demo() -> None:
    """Time a lazy chain beside NumPy, quantise a made-up model, and report on a small dump."""
    click.echo("All files are made up and temporary. A first run also compiles its kernels.")
    _race()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.chdir(folder),
    ):
        _quantize()
        _report()


def _race() -> None:
    from tabulate import tabulate  # every command's start-up would pay for it

    _heading("1. Draw, crop, mirror and normalise images in one pass, beside NumPy")
    click.echo(f"\n{inspect.getsource(timing.make_batch)}")
    click.echo("xl.copyto(batch, make_batch(xl.lazy(images)))")
    click.echo('np.copyto(batch, make_batch(images), casting="unsafe")\n')
    rows = []
    for job, moved_bytes, ours, numpy, memcpy in timing.time_jobs():
        speeds = (moved_bytes / seconds / 1e9 for seconds in (ours, numpy, memcpy))
        rows.append([job, *speeds, f"{numpy / ours:.1f}x"])
    click.echo(tabulate(rows, _HEADINGS, floatfmt=".1f"))
    click.echo(
        "\nEvery bit matches NumPy, which has one thread and makes an array for each step.\n"
        "torch.compile and jax.jit come much closer."
    )


def _quantize() -> None:
    count = model.save_model(Path("llama"))
    _heading(f"2. Quantise a Llama of {count / 1e6:.0f} million weights, and judge the result")
    _run("convert llama llama-w4a16 --quantize w4a16")
    _run("diff llama llama-w4a16 --summary", expected_status=1)


def _report() -> None:
    _heading("3. Find what fills memory in XLA's dump of a training step")
    Path("train_step.hlo").write_text(dump.TRAIN_STEP)
    _run("hlo report train_step.hlo")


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
