"""Results on standard output, as a table, CSV or JSON."""

import csv
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from hipjax.cli import printable
from hipjax.cli.options import Json

Record = dict[str, Any]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclasses.dataclass(frozen=True)
class Table:
    """A command's options for its results."""

    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False
    as_json: Json = False

    def __post_init__(self) -> None:
        if self.as_csv and self.as_json:
            raise ValueError("choose one of --csv and --json")

    def show(self, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        records = [dict(zip(columns, row, strict=True)) for row in rows]
        printer = _print_csv if self.as_csv else _print_json if self.as_json else _print_table
        printer(columns, records)


def _print_json(_: Sequence[str], records: Sequence[Record]) -> None:
    print(json.dumps(list(records), indent=1, default=str, allow_nan=False))


def _print_csv(columns: Sequence[str], records: Sequence[Record]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(record[name]) for name in columns] for record in records)


def _inert(value: Any) -> Any:
    """Text that a spreadsheet will not run as a formula. A path stays a valid path."""
    if isinstance(value, str | Path) and str(value).lstrip(" ").startswith(_FORMULA_STARTS):
        return f"./{value}" if isinstance(value, Path) else f"'{value}"
    return value


def _print_table(columns: Sequence[str], records: Sequence[Record]) -> None:
    def cell(value: Any) -> str:
        return f"{value:.4f}" if isinstance(value, float) else printable(str(value))

    rows = [list(map(cell, columns)), *([cell(r[name]) for name in columns] for r in records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [">" if records and isinstance(records[0][n], int | float) else "<" for n in columns]
    for row in rows:
        cells = zip(row, sides, widths, strict=True)
        print("  ".join(f"{text:{side}{width}}" for text, side, width in cells).rstrip())
