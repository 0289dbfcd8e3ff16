"""An image file, as the RGB picture that a person would see in it."""

import contextlib
import io

from PIL import Image, ImageOps, UnidentifiedImageError

from baton.media.rules import MediaError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # no other decoder sees a client's bytes


def open_picture(data: bytes, max_pixels: int | None = None) -> Image.Image:
    """Upright, with white behind what is transparent. Of an animation, the first frame."""
    try:
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)  # reads only the header
        if max_pixels is not None and picture.width * picture.height > max_pixels:
            raise MediaError(
                f"it has {picture.width} by {picture.height} pixels, "
                f"and the limit is {max_pixels:,} in all (--max-image-pixels)"
            )
        picture.load()
        with contextlib.suppress(Exception):  # viewers show a picture whose EXIF data is broken
            ImageOps.exif_transpose(picture, in_place=True)
        return _to_rgb(picture)
    except MediaError:
        raise
    except UnidentifiedImageError:
        raise MediaError("it is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise MediaError("it has far too many pixels (--max-image-pixels)") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise MediaError(f"its file is damaged: {error}") from None


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        picture = picture.point(lambda value: value / 257 + 0.5).convert("L")
        picture.info.pop("transparency", None)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")
