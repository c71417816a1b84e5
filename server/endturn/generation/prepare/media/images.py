"""Decode an image file into upright RGB pixels."""

import io
import math

import numpy as np
from PIL import Image, ImageOps

from endturn.generation.prepare.media.limits import Budget, unreadable

# Pillow reads dozens of other formats, some of them by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def read_image(file: bytes, budget: Budget, limit: str) -> Image.Image:
    """Decode an image, after counting its pixels against the budget's `limit`."""
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
        budget.spend(limit, image.width * image.height)  # Only the header has been read so far.
        upright = _in_eight_bits(ImageOps.exif_transpose(image)).convert("RGBA")
    except Image.DecompressionBombError:
        budget.spend(limit, math.inf)
        raise
    except (OSError, ValueError, SyntaxError):
        raise unreadable("image", "it is not a whole PNG, JPEG, WebP or GIF image.") from None
    # Transparent pixels are mostly black underneath, which would hide black lines.
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey to 8 bits. Pillow would clip it at 255, turning nearly all of it white."""
    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    grey = Image.fromarray((levels >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey
