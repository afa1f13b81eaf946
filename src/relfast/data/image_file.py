"""Which image files are read, and how."""

import contextlib
import hashlib
import io
import warnings
from collections.abc import Iterator
from typing import IO

from PIL import Image, PngImagePlugin, UnidentifiedImageError

from relfast.data import heic, png, tones
from relfast.data.resize import as_stored, fit, orientation, to_srgb
from relfast.data.rules import Rules
from relfast.data.source import NOT_AN_IMAGE, Item, Target, UnreadableError
from relfast.data.threads import Allowance

MOST_PIXELS, MOST_BYTES = 250_000_000, 2**30
Image.MAX_IMAGE_PIXELS = MOST_PIXELS  # Pillow's own limit is below a phone's 200 megapixels.
# And its limit for one of a PNG's texts is below an editor's history.
_MOST_METADATA = Rules().most_png_metadata
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MOST_METADATA)
# For the images that are being decoded at one time. Pillow holds a pixel in four bytes, and makes copies.
WORKING_MEMORY, _BYTES_PER_PIXEL = Allowance(2**31), 12

# Named, since Pillow would hand some other formats to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
# fmt: off
SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".bmp", ".tif", ".tiff", ".gif",
    ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2",
})
# Pictures of other kinds. Most raw files begin as a TIFF does, and would give their thumbnails.
UNREAD_SUFFIXES = frozenset({
    ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".orf", ".raf", ".rw2",
    ".pef", ".srw", ".raw", ".psd", ".xcf", ".svg", ".eps", ".pdf", ".exr", ".hdr", ".dcm", ".tga", ".dds",
})
# fmt: on
_HEAD = 64


def _accepts(name: str, head: bytes) -> bool:
    if name not in Image.OPEN:
        Image.init()
    accept = Image.OPEN.get(name, (None, None))[1]
    return accept is not None and accept(head) is True


def _format(head: bytes, rules: Rules) -> str:
    if not head:
        raise UnreadableError("it is empty")
    if rules.reads_heic and heic.begins(head):
        if not heic.is_installed():
            raise UnreadableError(f"it is HEIC, which needs a decoder. Run: {heic.REMEDY}")
        return heic.FORMAT
    for name in _FORMATS:
        if _accepts(name, head):
            return name
    raise UnreadableError(NOT_AN_IMAGE)


def check_length(length: int) -> None:
    if length > MOST_BYTES:
        raise UnreadableError(f"it is larger than {MOST_BYTES >> 30} GiB")


def read_bytes(stream: IO[bytes], length: int, rules: Rules) -> bytes:
    """All of an image's file. Any other file is refused by its first bytes."""
    head = stream.read(_HEAD)
    _format(head, rules)
    check_length(length)
    return head + stream.read()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without Pillow's warnings on odd files. The filters are the process's, so workers must not use this."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _too_much_metadata(limit: int) -> UnreadableError:
    return UnreadableError(f"its metadata unpacks to more than {limit >> 20} MiB")


@contextlib.contextmanager
def opened(data: bytes, rules: Rules) -> Iterator[Image.Image]:
    """The image with only its header read. Whatever goes wrong inside is the file's fault."""
    too_large = f"it has more than {MOST_PIXELS // 10**6} megapixels"
    try:
        kind = _format(data[:_HEAD], rules)
        image = heic.opened(data) if kind == heic.FORMAT else Image.open(io.BytesIO(data), formats=[kind])
        if image.width * image.height > MOST_PIXELS:
            raise UnreadableError(too_large)
        yield image
    except (UnreadableError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableError(too_large) from None
    except UnidentifiedImageError:
        raise UnreadableError("its header is damaged, or of a kind that is not read") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        if "MAX_TEXT" in str(error):
            raise _too_much_metadata(_MOST_METADATA) from None
        raise UnreadableError(str(error).strip() or type(error).__name__) from None


def is_grey(image: Image.Image) -> bool:
    if image.mode == "P":
        image.load()
        return all(r == g == b for _, (r, g, b) in image.convert("RGB").getcolors() or [])  # type: ignore[misc]
    return tones.is_stored_as_grey(image)


def _is_plain(image: Image.Image) -> bool:
    """Whether any decoder would give the same pixels as `fit` starts from."""
    usual = image.mode in ("RGB", "L") and not image.has_transparency_data
    whole = image.format in ("JPEG", "MPO") or (image.format == "PNG" and orientation(image) == 1)
    return usual and whole and not to_srgb(image.info.get("icc_profile"), image.mode)


def _is_partly_clear(image: Image.Image) -> bool:
    if not image.has_transparency_data:
        return False
    alpha = (image if image.mode == "RGBA" else image.convert("RGBA")).getchannel("A")
    return alpha.getextrema()[0] != 255


def decode(data: bytes, target: Target, rules: Rules) -> Item:
    size, limit = target.size, rules.most_png_metadata
    with opened(data, rules) as image:
        if limit < _MOST_METADATA and image.format == "PNG" and png.has_metadata_over(data, limit):
            raise _too_much_metadata(limit)
        original, extent = as_stored(image, image.size), None
        # A JPEG can be decoded at down to an eighth. That aliases, unless the filter has a margin.
        # A HEIC would give its thumbnail.
        least = as_stored(image, (size.width * 7 // 5, size.height * 7 // 5))
        if image.format != heic.FORMAT and (draft := image.draft(None, least)):
            extent = draft[1][2:]
        with WORKING_MEMORY.taking(_BYTES_PER_PIXEL * image.width * image.height), contextlib.closing(image):
            shown, peak, notes = (
                tones.toned(image, data, target.white) if rules.reads_tones else (image, None, ())
            )
            pixels = fit(shown, size, target.channels, extent)
            if rules.reads_tones and target.channels < 4 and _is_partly_clear(shown):
                notes += ("partly transparent, and laid on white",)
            is_plain = shown is image and _is_plain(image)
        return Item(pixels, original, hashlib.sha256(data).digest(), is_plain, peak, notes)
