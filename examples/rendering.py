"""Made-up licence plates, drawn from fonts, with the place of every character."""

import functools
import string
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

ALPHABET = string.digits + string.ascii_uppercase.replace("O", "")
FILES = ["DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSansMono-Bold", "cmss10"]
HEIGHT = 48

# A plain engineering face, as most plates have. Each word is a stroke through points "xy" of a
# 5 x 9 grid; "~" rounds its corners, and a doubled point keeps one sharp.
STROKES = {
    "0": "~2040424648280806020020", "1": "113038", "2": "~0200404243080848",
    "3": "~010040432424 ~2444480807",
    "4": "300646 3338", "5": "400003 ~034345480807", "6": "~3010020508484545430305", "7": "004018",
    "8": "~24444020000424 ~24444828080424", "9": "~1838464340000303054543", "A": "082048 1636",
    "B": "0008 ~0040424404 ~0444464808", "C": "~424000020608484646", "D": "0008 ~004043454808",
    "E": "40000848 0434", "F": "400008 0434", "G": "~4240000206084844 2444", "H": "0008 4048 0444",
    "I": "2028", "J": "~4045480806", "K": "0008 4005 1448", "L": "000848", "M": "0800254048",
    "N": "08004840", "P": "0008 ~0040424404", "Q": "~2040424648280806020020 2648",
    "R": "0008 ~0040424404 2448", "S": "~41400002034546480807", "T": "0040 2028",
    "U": "~00060828484640",
    "V": "002840", "W": "0018223840", "X": "0048 4008", "Y": "002440 2428", "Z": "00400848",
}  # fmt: skip
# Other common forms. Faces 1 to 7 take each of them or not, and bend the grid a little.
OTHERS = {
    "0": "~20404448280804002020", "1": "023038", "2": "~010040424444 440848",
    "3": "004023 ~234345480807",
    "4": "200646 3438", "6": "300406 ~2444482808060424", "7": "01004018",
    "9": "184442 ~2404002040424424",
    "A": "08103048 0646", "D": "~004042464808 1018", "G": "~4140000206084845 2545 4548",
    "I": "2028 1030 1838", "J": "2040 ~4045480807", "K": "0008 0414 401448", "M": "0800234048",
    "Q": "~2040424648280806020020 2548", "W": "0008254840", "Z": "0040410708 0848",
}  # fmt: skip


@functools.cache
def font(name, size):
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf", f"{name}.ttf"), size)


@functools.cache
def glyph(character, face, width, weight):
    """A mask `HEIGHT` high and at most `width` wide. A `face` is a file's name or a number."""
    mask = Image.new("L", (160, 160))
    if face in FILES:
        shown = character.replace("0", "O")  # These fonts' zeros are dotted or slashed.
        ImageDraw.Draw(mask).text((20, 20), shown, 255, font(face, 100), stroke_width=weight // 6)
        mask, (left, _, right, _) = mask.crop(mask.getbbox()), font(face, 100).getbbox("H")
        natural = mask.width / (right - left) * (1.25 if "Mono" not in face else 1.1)
        return mask.resize((max(round(width * min(natural, 1)), 4), HEIGHT), Image.Resampling.BOX)
    pen, draw = 8 + weight, ImageDraw.Draw(mask)
    rng = np.random.default_rng([face, ord(character)])
    forms = OTHERS if face and character in OTHERS and rng.random() < 0.5 else STROKES
    waist = 4 + rng.uniform(-0.7, 0.7) * bool(face)
    for stroke in forms[character].split():
        x, y = np.array(list(map(int, stroke.lstrip("~")))).reshape(-1, 2).T
        points = np.column_stack([x, np.interp(y, [0, 4, 8], [0, waist, 8])])
        points = points * [(2 * width - pen) / 4, (2 * HEIGHT - pen) / 8] + 20
        for _ in range(3 * stroke.startswith("~")):
            cut = np.stack([3 * points[:-1] + points[1:], points[:-1] + 3 * points[1:]], 1) / 4
            points = np.concatenate([points[:1], cut.reshape(-1, 2), points[-1:]])
        draw.line(points.ravel().tolist(), 255, pen, "curve")
        for x, y in points[[0, -1]]:
            draw.rounded_rectangle(
                [x - pen / 2, y - pen / 2, x + pen / 2, y + pen / 2], pen / 4, 255
            )
    mask = mask.crop(mask.getbbox())
    return mask.resize((round(mask.width / 2), HEIGHT), Image.Resampling.BOX)


def emblem(rng, draw, centre, width, ink):
    """A dash, a shield, or two seals, with some marks on them."""
    width, kind = min(width, 28), rng.integers(3)
    for down, tall in [[(0, 6)], [(0, rng.uniform(18, 36))], [(-13, 22), (13, 22)]][kind]:
        low, high = (
            centre + np.array([sign * width / 2, down + sign * tall / 2]) for sign in (-1, 1)
        )
        draw.rounded_rectangle([*low, *high], 5 * kind, int(rng.uniform(ink, ink + 90 * kind)), ink)
        for _ in range(2 * kind):
            draw.line(rng.uniform(low, high, (2, 2)).ravel().tolist(), int(rng.integers(256)), 3)


def plate(rng, text=None, face="any"):
    """A picture, its text, and the centres (x, y) of its characters, which are `HEIGHT` high."""
    is_long = text is not None or rng.random() < 0.6
    if text is None:
        kinds = rng.random(rng.choice([5, 6, 7, 7, 7, 8])) < 0.35
        text = "".join(rng.choice(list(ALPHABET[:10] if digit else ALPHABET)) for digit in kinds)
    if face == "any":
        face = [*FILES, *range(8)][rng.integers(len(FILES) + 8)]
    width = 2 * int(rng.integers(11, 18) if is_long else rng.integers(8, 13))
    weight, gap = int(rng.choice([3, 6, 9] if is_long else [1, 3, 6])), rng.uniform(2.5, 8)
    masks = [glyph(character, face, width, weight) for character in text]
    widths = np.array([max(mask.width, width * rng.choice([0.5, 1])) for mask in masks])
    breaks = np.zeros(len(text))
    breaks[rng.integers(1, len(text) - 1, rng.integers(3))] = rng.uniform(8, 1.7 * width)
    left, right, above = (
        rng.uniform(5, 34),
        rng.uniform(5, 20),
        rng.uniform(6, 12) if is_long else rng.uniform(18, 30),
    )
    xs = left + np.cumsum(widths + gap + breaks) - gap - widths / 2
    size = round(xs[-1] + widths[-1] / 2 + right), round(HEIGHT + 2 * above)
    paper, ink = int(rng.uniform(150, 255)), int(rng.uniform(0, 90))
    picture = Image.new("L", size, paper)
    draw = ImageDraw.Draw(picture)
    if left > 22:
        draw.rectangle([0, 0, left - 7, size[1]], int(rng.uniform(30, 150)))
        draw.text(((left - 7) / 2, 0.75 * size[1]), text[0], 255, font(FILES[1], 16), "mm")
        draw.ellipse([3, 10, left - 10, left - 3], None, 200)
    for x, own, space in zip(xs, widths, breaks, strict=True):
        if space > 14 and rng.random() < 0.75:
            emblem(
                rng, draw, np.array([x - own / 2 - (space + gap) / 2, size[1] / 2]), space - 4, ink
            )
    for y in () if is_long else (above / 2, size[1] - above / 2):
        words = "".join(rng.choice(list(string.ascii_letters + " "), rng.integers(4, 14)))
        draw.text(
            (size[0] / 2, y), words, ink + 30, font(rng.choice(FILES), int(above * 0.7)), "mm"
        )
    draw.rounded_rectangle([0, 0, size[0] - 1, size[1] - 1], 6, None, ink, int(rng.integers(1, 6)))
    for x, mask in zip(xs, masks, strict=True):
        picture.paste(ink, (round(x - mask.width / 2), round(above)), mask)
    centres = np.column_stack([xs, np.full(len(xs), round(above) + HEIGHT / 2)])
    return picture.filter(ImageFilter.GaussianBlur(0.7)), text, centres
