import io
import random
import struct
import zlib

import pytest
from PIL import Image

from baton.media.pictures import open_picture
from baton.media.rules import MediaError
from tests.support.media import file_of, plain

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def filled(mode, colour):
    return Image.new(mode, (16, 16), colour)


def animation(kind, **options):
    frames = {"save_all": True, "append_images": [filled("RGB", BLUE)]}
    return file_of(filled("RGB", RED), kind, **frames, **options)


FILES = {
    "PNG": (plain(RED), RED),
    "JPEG": (file_of(filled("RGB", RED), "JPEG", progressive=True), RED),
    "JPEG of a phone": (animation("MPO"), RED),
    "WebP": (file_of(filled("RGB", RED), "WEBP"), RED),
    "animated WebP": (animation("WEBP", lossless=True), RED),
    "animated GIF": (animation("GIF"), RED),
    "grey": (file_of(filled("L", 90), "JPEG"), (90, 90, 90)),
    "16-bit grey": (file_of(filled("I;16", 90 * 257)), (90, 90, 90)),
    "one bit": (file_of(filled("1", 1)), WHITE),
    "CMYK": (file_of(filled("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
    "clear": (file_of(filled("RGBA", (0, 0, 0, 0))), WHITE),
    "half clear": (file_of(filled("RGBA", (*RED, 128)), "WEBP", lossless=True), (255, 127, 127)),
    "clear grey": (file_of(filled("LA", (0, 0))), WHITE),
    "clear GIF": (file_of(filled("P", 0), "GIF", transparency=0), WHITE),
    "clear colour": (file_of(filled("RGB", RED), transparency=RED), WHITE),
    "broken EXIF": (file_of(filled("RGB", RED), "JPEG", exif=b"Exif\0\0nonsense"), RED),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_colour_that_a_person_sees(name):
    data, colour = FILES[name]
    picture = open_picture(data)
    assert picture.mode == "RGB"
    assert picture.getpixel((4, 4)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "PNG"])
def test_exif_turns_a_picture_upright(kind):
    stored = Image.new("RGB", (64, 32), BLUE)
    stored.paste(RED, (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6  # the stored left side is the top
    picture = open_picture(file_of(stored, kind, exif=exif))
    assert picture.size == (32, 64)
    assert picture.getpixel((16, 8)) == pytest.approx(RED, abs=5)
    assert picture.getpixel((16, 56)) == pytest.approx(BLUE, abs=5)


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "ICO", "EPS", "PPM"])
def test_other_formats_are_refused_though_pillow_reads_them(kind):
    data = file_of(filled("RGB", RED), kind)
    assert Image.open(io.BytesIO(data)).format == kind
    with pytest.raises(MediaError, match="not a PNG, JPEG, WebP or GIF"):
        open_picture(data)


@pytest.mark.parametrize(("side", "message"), [(1001, "1001 by 1001"), (10**5, "far too many")])
def test_pixels_are_counted_from_the_header_alone(side, message):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    lying = plain(RED)[:12] + header + struct.pack(">I", zlib.crc32(header)) + plain(RED)[33:]
    with pytest.raises(MediaError, match=f"{message}.*--max-image-pixels"):
        open_picture(lying, 10**6)
    assert open_picture(plain(RED), 64).size == (8, 8)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_half_a_file_is_refused(kind):
    noise = Image.frombytes("RGB", (64, 64), random.Random(0).randbytes(64 * 64 * 3))
    data = file_of(noise, kind)
    with pytest.raises(MediaError, match="damaged"):
        open_picture(data[: len(data) // 2])
