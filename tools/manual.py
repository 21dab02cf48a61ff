"""Gather the pages of the site in build/manual, for `zensical build --strict` to render.

They are docs/ and some more. The front page is the README. The API pages list each public module's
`__all__`, for mkdocstrings to fill in from the docstrings. The commands' page is their `--help`.
"""

import importlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import click
import griffe

from xlarray.cli import xlarray

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "build" / "manual"
MODULES = "xlarray", "xlarray.algebra", "xlarray.checkpoint", "xlarray.hlo"


def main() -> None:
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES)
    shutil.copy(ROOT / "LICENSE", PAGES / "LICENSE.txt")
    shutil.copy(ROOT / "CHANGELOG.md", PAGES)
    (PAGES / "api").mkdir()
    generated = {
        "index.md": front_page(),
        "api/commands.md": "\n\n".join(["# Command line", *help_sections(xlarray, "xlarray")]),
        **{f"api/{module}.md": api_page(module) for module in MODULES},
    }
    for path, text in generated.items():
        (PAGES / path).write_text(text, encoding="utf-8")


def front_page() -> str:
    """The README, with its links as seen from docs/."""
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    return text.replace("](docs/", "](").replace("](LICENSE)", "](LICENSE.txt)")


def api_page(name: str) -> str:
    module = importlib.import_module(name)
    public = [each for each in module.__all__ if not each.startswith("_")]
    functions_first = sorted(public, key=lambda each: (each[0].isupper(), each))
    entries = [f"::: {name}.{each}" for each in functions_first]
    return "\n\n".join([f"# {name}", fence_examples(module.__doc__), *entries])


def help_sections(
    command: click.Command, name: str, parent: click.Context | None = None
) -> Iterator[str]:
    context = click.Context(command, parent, name, terminal_width=88, **command.context_settings)
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```"
    if isinstance(command, click.Group):
        for each in command.list_commands(context):
            yield from help_sections(command.commands[each], each, context)


def fence_examples(text: str) -> str:
    """Mark each paragraph that starts with `>>>` as code, or Markdown takes it for a quotation."""
    return re.sub(r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE)


class FenceExamples(griffe.Extension):
    """For mkdocstrings, which by itself finds only the examples under an "Examples:" heading."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = fence_examples(obj.docstring.value)


if __name__ == "__main__":
    main()
