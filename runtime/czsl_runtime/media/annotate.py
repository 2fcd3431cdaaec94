"""Draws an image with its predictions as a caption."""

import contextlib
import functools

from PIL import Image, ImageDraw, ImageFont

from czsl_core.images.decoding import ImageSource, decode
from czsl_runtime.results import Answer

_MIN_WIDTH = 320
_MAX_PAIRS = 3
_TOP_PAIR_COLOUR = "#ffffff"
_OTHER_PAIR_COLOUR = "#b4b4b4"
_UNSURE_COLOUR = "#ffc94d"
_BACKGROUND = "#1c1c1c"


def annotate(image: ImageSource, answer: Answer) -> Image.Image:
    """Make a new RGB image with the best pairs as a caption. It goes below the full-size image, so it hides nothing."""
    photo = decode(image)
    lines = _caption_lines(answer)
    font_size = max(max(photo.size) // 36, 14)
    font = _font(font_size)
    line_height = round(1.35 * font_size)
    margin = font_size // 2

    line_widths = [round(font.getlength(text)) + 2 * margin for text, _ in lines]
    width = max(photo.width, _MIN_WIDTH, *line_widths)
    height = photo.height + line_height * len(lines) + 2 * margin
    canvas = Image.new("RGB", (width, height), _BACKGROUND)
    canvas.paste(photo, ((width - photo.width) // 2, 0))

    draw = ImageDraw.Draw(canvas)
    for row, (text, colour) in enumerate(lines):
        top = photo.height + margin + line_height * row
        draw.text((margin, top), text, colour, font)
    return canvas


def _caption_lines(answer: Answer) -> list[tuple[str, str]]:
    """List each line's text and colour. Only the first line stands out."""
    lines = [("unsure", _UNSURE_COLOUR)] if answer.unsure else []
    for pair in answer[:_MAX_PAIRS]:
        percentage = "" if pair.confidence is None else f"{pair.confidence:.0%}  "
        colour = _OTHER_PAIR_COLOUR if lines else _TOP_PAIR_COLOUR
        lines.append((f"{percentage}{pair.state} {pair.object}", colour))
    return lines


@functools.lru_cache(8)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    with contextlib.suppress(OSError):  # it has more alphabets than Pillow's own
        return ImageFont.truetype("DejaVuSans.ttf", size)
    return ImageFont.load_default(size)
