"""Arguments that several commands share."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from hipjax._core.limits import MAX_PIXELS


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
Json = Annotated[bool, Option("--json", help="Print JSON.")]

Pages = Annotated[
    Literal["bands", "frames"] | None,
    Option(help="What the pages of a multi-page file are. By default, what it declares."),
]
MaxPixels = Annotated[int, Option(min=1, help="Refuse to read more pixels than this at once.")]
Crop = Annotated[int | None, Option(min=1, help="Keep this many central pixels each way.")]
Overlays = Annotated[
    Path | None, Option(help="A folder in which to draw the result on each image.")
]
Features = Annotated[
    str | None,
    Option(
        help="Use a pretrained network's features: resnet18, dinov2, or a folder of their weights. "
        "With a fitted model, name only the folder."
    ),
]
AnyUnits = Annotated[
    bool, Option("--any-units", help="Take even values far outside the model's range.")
]


@dataclasses.dataclass(frozen=True)
class Opening:
    """How any file is read."""

    pages: Pages = None
    no_data: Annotated[
        float | None, Option(help="A value, such as 0 or nan, that marks pixels with no data.")
    ] = None
    max_pixels: MaxPixels = MAX_PIXELS


@dataclasses.dataclass(frozen=True)
class Reading(Opening):
    """And how it is made to suit a model."""

    grey: Annotated[bool, Option("--grey", help="Turn colour into grey.")] = False
    eight_bit: Annotated[bool, Option("--eight-bit", help="Shrink 16-bit files to 8 bits.")] = False


@dataclasses.dataclass(frozen=True)
class Preparing(Reading):
    """And what only training may choose."""

    crop: Crop = None
    magnitude: Annotated[
        Literal["log", "root"] | None, Option(help="Take the log or the root of the magnitude.")
    ] = None
    gain: Annotated[bool, Option("--gain", help="Scale each image to unit RMS.")] = False


def spelled_out(command: Callable[..., Any]) -> Callable[..., Any]:
    """A command as typer needs it: each parameter that is a dataclass gives way to its fields."""

    def parameters(function: Any) -> list[inspect.Parameter]:
        found = inspect.signature(function, eval_str=True).parameters.values()
        return [x.replace(kind=x.KEYWORD_ONLY) for x in found]

    own = parameters(command)
    groups: dict[str, Any] = {
        x.name: x.annotation for x in own if dataclasses.is_dataclass(x.annotation)
    }
    flat = [y for x in own for y in (parameters(x.annotation) if x.name in groups else [x])]

    @functools.wraps(command)
    def run(**given: Any) -> Any:
        for name, group in groups.items():
            given[name] = group(**{x.name: given.pop(x.name) for x in parameters(group)})
        return command(**given)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {x.name: x.annotation for x in flat}
    return run
