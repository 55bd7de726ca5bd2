"""The list of commands."""

import io
import logging
import sys
from collections.abc import Sequence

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
    restore,
    say,
    segment,
    templates,
)

app = typer.Typer(
    help="Generative image models with exact log-probabilities.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    fit.fit,
    density.score,
    density.sample,
    inspect.inspect,
    segment.segment,
    *(restore.denoise, restore.inpaint, restore.upscale, restore.deblur, restore.fuse),
    restore.fit_denoiser,
    *(codec.compress, codec.decompress),
    bench.bench,
):
    app.command()(command)
for name, group in {"classify": classify, "anomaly": anomaly, "templates": templates}.items():
    app.add_typer(group.app, name=name)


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
