"""An image with its answer written under it."""

import contextlib
import functools

from PIL import Image, ImageDraw, ImageFont

from czsl_core.images.preprocess import ImageSource, decode
from czsl_runtime.results import Answer

_LEAST_WIDTH, _MOST_LINES = 320, 3
_SURE, _UNSURE, _OTHER, _GROUND = "#ffffff", "#ffc94d", "#b4b4b4", "#1c1c1c"


def annotate(image: ImageSource, answer: Answer) -> Image.Image:
    """The caption is added below, so that it hides nothing."""
    photo = decode(image)
    lines = [("unsure", _UNSURE)] if answer.unsure else []
    for pair in answer[:_MOST_LINES]:
        share = "" if pair.confidence is None else f"{pair.confidence:.0%}  "
        lines.append((f"{share}{pair.state} {pair.object}", _OTHER if lines else _SURE))
    size = max(max(photo.size) // 36, 14)
    font, step, margin = _font(size), round(1.35 * size), size // 2
    width = max(photo.width, _LEAST_WIDTH, *(round(font.getlength(text)) + 2 * margin for text, _ in lines))
    canvas = Image.new("RGB", (width, photo.height + step * len(lines) + 2 * margin), _GROUND)
    canvas.paste(photo, ((width - photo.width) // 2, 0))
    draw = ImageDraw.Draw(canvas)
    for row, (text, colour) in enumerate(lines):
        draw.text((margin, photo.height + margin + step * row), text, colour, font)
    return canvas


@functools.lru_cache(8)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    with contextlib.suppress(OSError):  # it has more alphabets than Pillow's own
        return ImageFont.truetype("DejaVuSans.ttf", size)
    return ImageFont.load_default(size)
