"""Arguments that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"0*([1-9]\d*)(?:x0*([1-9]\d*))?", text)):
        raise BadParameter(f"expected HEIGHTxWIDTH or one number, such as 96x128, got {text!r}.")
    return int(found[1]), int(found[2] or found[1])


def size_option(help: str) -> Any:
    return Option(parser=_size, metavar="HxW", help=help)


Inputs = Annotated[
    list[Path], Argument(metavar="FILES...", help="Image files, or folders of them.")
]
Input = Annotated[Path, Argument(metavar="FILE", help="An image file.")]
Prior = Annotated[
    str | None, Option(help="A model of your own kind of images. By default, one of photographs.")
]
ModelFile = Annotated[
    str, Argument(metavar="MODEL", help="A model file, or natural-grey or natural-colour.")
]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Force = Annotated[bool, Option("--force", help="Overwrite files that exist.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds all that is random.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]
Csv = Annotated[bool, Option("--csv", help="Print CSV.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

Pages = Annotated[
    Literal["bands", "frames"] | None,
    Option(help="What the pages of a multi-page file are. By default, what it declares."),
]
NoData = Annotated[
    float | None, Option(help="A value, such as 0 or nan, that marks pixels with no data.")
]
Grey = Annotated[bool, Option("--grey", help="Turn colour into grey.")]
EightBit = Annotated[bool, Option("--eight-bit", help="Shrink 16-bit files to 8 bits.")]
MaxPixels = Annotated[int, Option(min=1, help="Refuse to read more pixels than this at once.")]
Crop = Annotated[int | None, Option(min=1, help="Keep this many central pixels each way.")]
Magnitude = Annotated[
    Literal["log", "root"] | None, Option(help="Take the log or the root of the magnitude.")
]
Gain = Annotated[bool, Option("--gain", help="Scale each image to unit RMS.")]
Overlays = Annotated[
    Path | None, Option(help="A folder in which to draw the result on each image.")
]
AnyUnits = Annotated[
    bool, Option("--any-units", help="Take even values far outside the model's range.")
]
