"""What Pillow does not tell of a PNG's chunks."""

import contextlib
import struct
import zlib
from collections.abc import Iterator


def chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The kind and the content of each chunk, apart from those that hold the pixels."""
    start = 8
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        if kind == b"IEND":
            return
        if kind not in (b"IDAT", b"fdAT"):
            yield kind, data[start + 8 : start + 8 + length]
        start += length + 12


def has_metadata_over(data: bytes, limit: int) -> bool:
    """Whether a compressed text or profile unpacks to more than this many bytes."""
    for kind, content in chunks(data):
        after_name = content.partition(b"\0")[2]
        if kind in (b"zTXt", b"iCCP"):
            packed = after_name[1:]
        elif kind == b"iTXt" and after_name[:1] != b"\0":
            packed = after_name[2:].split(b"\0", 2)[-1]
        else:
            continue
        with contextlib.suppress(zlib.error):
            (unpacker := zlib.decompressobj()).decompress(packed, limit)
            if unpacker.unconsumed_tail:
                return True
    return False
