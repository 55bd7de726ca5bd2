"""The list of commands."""

import io
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

import typer

import hipjax as hj
from hipjax.cli import (
    anomaly,
    bench,
    classify,
    codec,
    density,
    fit,
    inspect,
    options,
    restore,
    say,
    segment,
    templates,
)

_GROUPS: list[Any] = [
    (
        "classify",
        "Learn classes from a few images each, and recognise them.",
        *(classify.fit, classify.predict, classify.detect),
    ),
    ("anomaly", "Learn from normal images, and find defects.", anomaly.fit, anomaly.score),
    (
        "templates",
        "Learn templates from patches, and find them in images.",
        *(templates.learn, templates.find),
    ),
]

app = typer.Typer(
    help="Generative image models with exact log-probabilities.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _add(app: typer.Typer, *commands: Callable[..., Any]) -> None:
    for command in commands:
        app.command()(options.spelled_out(command))


_add(app, fit.fit, density.score, density.sample, inspect.inspect, segment.segment)
_add(app, restore.denoise, restore.inpaint, restore.upscale, restore.deblur, restore.fuse)
_add(app, restore.fit_denoiser, codec.compress, codec.decompress, bench.bench)
for name, about, *commands in _GROUPS:
    app.add_typer(group := typer.Typer(help=about, rich_markup_mode=None), name=name)
    _add(group, *commands)


def run(arguments: Sequence[str]) -> int:
    if list(arguments) == ["--version"]:
        print(f"hipjax {hj.__version__}")
        return 0
    logging.getLogger("tifffile").disabled = True  # What matters of its log is raised as an error.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return app(list(arguments) or ["--help"], prog_name="hipjax", standalone_mode=False) or 0
    except typer.TyperException as error:
        say(f"error: {getattr(error, 'format_message', error.__str__)()} See --help.")
        return 2
