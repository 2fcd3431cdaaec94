"""Draws an image with its predictions: as a caption, or as a labelled box around each object."""

import contextlib
import functools
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from czsl_core.images.decoding import ImageSource, decode
from czsl_runtime.results import Answer

_MIN_WIDTH = 320
_MAX_PAIRS = 3
_TOP_PAIR_COLOUR = "#ffffff"
_OTHER_PAIR_COLOUR = "#b4b4b4"
_UNSURE_COLOUR = "#ffc94d"
_BOX_COLOUR = "#4dd2ff"
_BACKGROUND = "#1c1c1c"


def annotate(image: ImageSource, answers: Sequence[Answer]) -> Image.Image:
    """Make a new RGB image of full size, with the one answer for all of it or with those for its boxes."""
    photo = decode(image)
    return _with_boxes(photo.copy(), answers) if answers[0].box else _with_caption(photo, answers[0])


def _with_boxes(photo: Image.Image, answers: Sequence[Answer]) -> Image.Image:
    font_size = max(max(photo.size) // 72, 11)
    draw = ImageDraw.Draw(photo)
    for answer in answers:
        assert answer.box is not None
        left, top, right, bottom = answer.box
        colour = _UNSURE_COLOUR if answer.unsure else _BOX_COLOUR
        draw.rectangle((left, top, right - 1, bottom - 1), outline=colour, width=max(font_size // 6, 2))
        name, confidence = answer.decision.name, answer.decision.confidence
        words = (answer.track and f"#{answer.track}", name, confidence and f"{confidence:.0%}", answer.unsure and "?")
        text = " ".join(word for word in words if word)
        width, height = round(_font(font_size).getlength(text)) + 4, round(1.35 * font_size)
        x, y = max(min(left, photo.width - width), 0), max(top - height, 0)
        draw.rectangle((x, y, x + width, y + height), colour)
        draw.text((x + 2, y), text, _BACKGROUND, _font(font_size))
    return photo


def _with_caption(photo: Image.Image, answer: Answer) -> Image.Image:
    """Put the best pairs below the image, where they hide nothing."""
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
