"""Builds docs/commands.md from the real commands. Run this module to write it."""

from enum import EnumType
from pathlib import Path
from typing import get_args

import typer

from gateway.cli.app import app

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"
INTRODUCTION = """\
# Commands

Results go to standard output, and everything else to standard error. The exit status is 0 for
success, 1 for a failure and 2 for wrong usage. `--config FILE` may also come before any command.
"""


def _sections(command, words):
    if hasattr(command, "commands"):
        for name, child in command.commands.items():
            yield from _sections(child, [*words, name])
        return
    yield f"\n## {' '.join(words)}\n\n{command.help}\n"
    if command.params:
        yield "\n| Option | Meaning |\n|---|---|\n"
    for param in command.params:
        is_option = param.param_type_name == "option"
        name = " / ".join([*param.opts, *param.secondary_opts]) if is_option else param.name.upper()
        kind = param.type_descriptor.annotation
        choices = kind if isinstance(kind, EnumType) else get_args(kind)
        is_choice = choices and all(isinstance(each, str) for each in choices)
        value = "\\|".join(choices) if is_choice else param.metavar or ""
        extra = " Required." if param.required and is_option else ""
        extra += f" Default: `{param.default}`." if param.default else ""
        yield f"| `{f'{name} {value}'.strip()}` | {param.help}{extra} |\n"


def page():
    return INTRODUCTION + "".join(_sections(typer.main.get_command(app), ["tallygate"]))


if __name__ == "__main__":
    PAGE.write_text(page())
