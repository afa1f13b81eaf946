"""Writes frames as an MP4, a GIF or a WebP."""

import importlib.util
import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

from PIL import Image

from relfast.runs import pictures
from relfast.system.atomic import replacing
from relfast.system.errors import UserError
from relfast.system.progress import counted
from relfast.system.size import Size

SUFFIXES = (".gif", ".webp", ".mp4")
_MOST_FRAMES, _LONGEST_SIDE = 100_000, 8192  # H.264's highest level goes no wider.
_MOST_HELD_PIXELS = 2**28  # Pillow holds all the frames of a GIF or a WebP in memory.
_SLOWEST, _FASTEST, _FASTEST_GIF = 0.1, 240, 50  # Browsers slow a faster GIF down.
_QUALITY = 18  # x264's constant rate factor. Its default, 23, smears fur and grass.
_BT709, _SRGB_CURVE, _VIDEO_RANGE = 1, 13, 1  # From ITU-T H.273, and FFmpeg's AVColorRange.


def is_mp4(path: Path) -> bool:
    return path.suffix.lower() == ".mp4"


def usual_rate(path: Path) -> int:
    return 30 if is_mp4(path) else 20


def room(path: Path, frames: int) -> float:
    """The pixels that a frame may have by default. It leaves a margin for borders."""
    return math.inf if is_mp4(path) else _MOST_HELD_PIXELS / 2 / frames


def check_rate(path: Path, rate: float) -> None:
    fastest = _FASTEST_GIF if path.suffix.lower() == ".gif" else _FASTEST
    if not _SLOWEST <= rate <= fastest:
        raise UserError(f"--fps must be from {_SLOWEST} to {fastest} for {path.name}, not {rate:g}")


def check_size(size: Size) -> None:
    if max(size) > _LONGEST_SIDE:
        raise UserError(
            f"the picture would be {size}, and the most is {_LONGEST_SIDE:,} a side. Lower --scale"
        )


def _check(path: Path, size: Size, count: int) -> None:
    check_size(size)
    most = (
        _MOST_FRAMES if is_mp4(path) else min(_MOST_FRAMES, _MOST_HELD_PIXELS // (size.width * size.height))
    )
    if not 1 <= count <= most:
        advice = "" if is_mp4(path) else ". Lower --scale, or write an .mp4"
        raise UserError(
            f"--frames must be from 1 to {most:,} for {path.name} at {size}, not {count:,}{advice}"
        )


def _save_mp4(path: Path, frames: Iterable[Image.Image], size: Size, rate: float, signature: str) -> None:
    """H.264 in 4:2:0, which every player and phone shows."""
    import av

    # FFmpeg gets an open file, since it would take a name such as "a:b.mp4" for a protocol.
    with replacing(path) as file, av.open(file, "w", format="mp4") as container:
        container.metadata["comment"] = signature
        stream = container.add_stream(
            "libx264", Fraction(rate).limit_denominator(1001), {"crf": str(_QUALITY)}
        )
        even = Size(size.width + size.width % 2, size.height + size.height % 2)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = *even, "yuv420p"
        # Without these tags, players guess the colours from the size.
        codec.colorspace, codec.color_primaries = _BT709, _BT709
        codec.color_trc, codec.color_range = _SRGB_CURVE, _VIDEO_RANGE
        for picture in frames:
            frame = av.VideoFrame.from_image(picture).reformat(
                *even, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def save(path: Path, frames: Iterator[Image.Image], count: int, rate: float, signature: str) -> Size:
    """There are `count` frames, all of one size, which is returned. `rate` is in frames a second."""
    if is_mp4(path) and not importlib.util.find_spec("av"):
        raise UserError("an .mp4 needs PyAV. Run: pip install av (or write a .gif or a .webp)")
    first = next(frames)
    _check(path, size := Size(*first.size), count)
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = counted(itertools.chain([first], frames), count, "Drawing")
    if is_mp4(path):
        _save_mp4(path, frames, size, rate, signature)
        return size
    # A GIF counts in hundredths of a second. Rounding each frame's start keeps the whole at its length.
    unit = 10 if path.suffix.lower() == ".gif" else 1
    starts = [unit * round(1000 * number / rate / unit) for number in range(count + 1)]
    lengths = [end - start for start, end in itertools.pairwise(starts)]
    first, *others = frames
    pictures.save(path, first, signature, save_all=True, append_images=others, duration=lengths, loop=0)
    return size
