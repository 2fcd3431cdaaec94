"""Image files with particular contents."""

import io
import struct

import numpy as np
from PIL import Image, ImageCms

# Display P3's primaries, as CIE XYZ adapted to D50.
P3_COLORANTS = {
    b"rXYZ": (0.5151, 0.2412, -0.0011),
    b"gXYZ": (0.2920, 0.6922, 0.0419),
    b"bXYZ": (0.1571, 0.0666, 0.7841),
}


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def display_p3_png(colour, mode="RGB"):
    """Display P3 has sRGB's tone curve, so its profile is sRGB's with other primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in P3_COLORANTS.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    image = Image.new("RGB", (8, 8), colour).convert(mode, palette=Image.Palette.ADAPTIVE)
    return encoded(image, "PNG", icc_profile=bytes(profile))


def scene(seed, side=160):
    """A smooth picture that looks like no other seed's."""
    coarse = np.random.default_rng(seed).integers(20, 220, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def noisy_frame(width, height):
    """A scene with noise that only antialiasing averages out."""
    noise = np.random.default_rng(0).integers(0, 32, (height, width, 3), dtype=np.uint8)
    return np.asarray(scene(0).resize((width, height))) ^ noise
