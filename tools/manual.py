"""Gather the pages of the site in build/manual, for `zensical build --strict` to render.

Besides docs/, the site has the README as its front page, and a page of each command's `--help`. The
API pages list each public module's `__all__`, and the type aliases in those signatures, for
mkdocstrings to fill in. The site's own scripts are in tools/assets.
"""

import ast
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

ALIASES_OPENING = """# Type aliases

The signatures in this reference use these names for the types that they take and return. The names
are not public, so a program should not import them."""
ALIAS_OPTIONS = """
    options:
      show_attribute_values: true
      show_signature_annotations: false
      show_symbol_type_heading: false"""


def main() -> None:
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES)
    shutil.copytree(ROOT / "tools" / "assets", PAGES / "assets")
    shutil.copy(ROOT / "LICENSE", PAGES / "LICENSE.txt")
    shutil.copy(ROOT / "CHANGELOG.md", PAGES)
    (PAGES / "api").mkdir()
    generated = {
        "index.md": front_page(),
        "api/aliases.md": aliases_page(),
        "api/commands.md": "\n\n".join(["# Command line", *help_sections(xlarray, "xlarray")]),
        **{f"api/{module}.md": api_page(module) for module in MODULES},
    }
    for path, text in generated.items():
        (PAGES / path).write_text(text, encoding="utf-8")


def front_page() -> str:
    """Return the README, with its links as seen from docs/."""
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    return text.replace("](docs/", "](").replace("](LICENSE)", "](LICENSE.txt)")


def api_page(module: str) -> str:
    opening = fence_examples(importlib.import_module(module).__doc__)
    entries = [f"::: {path}" for path in public_paths(module)]
    return "\n\n".join([f"# {module}", opening, *entries])


def public_paths(module: str) -> list[str]:
    """Return the dotted paths of a module's public functions, and then those of its classes."""
    names = importlib.import_module(module).__all__
    functions_first = sorted(names, key=lambda name: (name[0].isupper(), name))
    return [f"{module}.{name}" for name in functions_first if not name.startswith("_")]


def aliases_page() -> str:
    extensions = griffe.load_extensions("dataclasses", UnquoteAliases)
    source = griffe.load("xlarray", search_paths=[ROOT], extensions=extensions).modules_collection
    pending = [source[path] for module in MODULES for path in public_paths(module)]
    aliases = {}
    while pending:
        for path in named_types(pending.pop()):
            if not path.startswith("xlarray.") or not is_type_alias(source[path]):
                continue
            alias = source[source[path].canonical_path]
            if alias.path not in aliases:
                aliases[alias.path] = alias
                pending.append(alias)  # its value may name other aliases
    by_name = sorted(aliases, key=lambda path: (aliases[path].name, path))
    return "\n\n".join([ALIASES_OPENING, *(f"::: {path}{ALIAS_OPTIONS}" for path in by_name)])


def named_types(entry: griffe.Object | griffe.Alias) -> Iterator[str]:
    """Yield the dotted path of each type that the reference shows in an entry's signatures."""
    if entry.is_class:
        for name, member in entry.all_members.items():
            if name == "__init__" or not name.startswith("_"):
                yield from named_types(member)
        return
    if entry.is_function:
        annotations = [*(parameter.annotation for parameter in entry.parameters), entry.returns]
    else:
        annotations = [entry.value if is_type_alias(entry) else entry.annotation]
    for annotation in annotations:
        if isinstance(annotation, griffe.Expr):
            for part in annotation.iterate(flat=True):
                if isinstance(part, griffe.ExprName):
                    yield part.canonical_path


def is_type_alias(entry: griffe.Object | griffe.Alias) -> bool:
    """Tell whether an entry is declared a `TypeAlias`, or is a module's `X[Y]` or `X | Y`."""
    if not entry.is_attribute:
        return False
    if entry.annotation is not None:
        return str(entry.annotation) == "TypeAlias"
    spells_a_type = isinstance(entry.value, griffe.ExprSubscript | griffe.ExprBinOp)
    return spells_a_type and entry.parent.is_module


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
    """Mark a docstring's examples as code. mkdocstrings finds only those under "Examples:"."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = fence_examples(obj.docstring.value)


class UnquoteAliases(griffe.Extension):
    """Read a quoted alias as the type that it spells, so that the names in it become links."""

    def on_attribute_instance(self, *, node: ast.AST, attr: griffe.Attribute, **_: object) -> None:
        if str(attr.annotation) == "TypeAlias":
            attr.value = griffe.safe_get_annotation(node.value, attr.parent, parse_strings=True)


if __name__ == "__main__":
    main()
