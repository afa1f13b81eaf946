"""Sets that data version 1 reads in one way, and later versions in another."""

import hashlib
import json
import shutil
import struct
import zlib

import numpy as np

from relfast.data.opening import open_source
from relfast.data.prepare import prepare
from relfast.system.size import Size
from tests.pictures import flat, png_of, put, tiff_of, zip_without_flags

RAMP = np.arange(0, 4096, 16, dtype=np.uint16).reshape(16, 16)
COLOUR = np.dstack([RAMP, RAMP.T, RAMP[::-1]])
FOUR = {"a/0.png": flat(10), "a/1.png": flat(50), "b/0.png": flat(90), "b/1.png": flat(130)}
ROWS = [[name, number % 2] for number, name in enumerate(FOUR)]
RUN = {"run/config.json": b"{}", "run/reals.png": flat(200)}


def folder(files):
    for name, data in files.items():
        put(f"set/{name}", data)
    return "set"


def archive(kind):
    return shutil.make_archive("set", kind, folder(FOUR | RUN | {"run/metrics.jsonl": b""}))


def listed(rows, *names):
    return folder(FOUR | dict.fromkeys(names or ["dataset.json"], json.dumps({"labels": rows}).encode()))


def unflagged():
    zip_without_flags("set.zip", {f"{name}/0.png".encode(): flat(n * 70) for n, name in enumerate("é猫яb")})
    return "set.zip"


def arrays(images, labels="ab"):
    np.savez("set.npz", images=images, labels=list(labels))
    return "set.npz"


def with_text(length):
    return png_of(np.uint8(RAMP >> 4), zTXt=b"history\0\0" + zlib.compress(bytes(length)))


SETS = {
    "tones": lambda: folder(
        {
            "a/grey.png": png_of(RAMP),
            "a/colour.png": png_of(COLOUR),
            "a/keyed.png": png_of(RAMP, tRNS=bytes(2)),
            "b/gamma.png": png_of(np.uint8(RAMP >> 4), gAMA=struct.pack(">I", 100_000)),
            "b/inverted.tif": tiff_of(RAMP, PhotometricInterpretation=0),
            "b/signed.tif": tiff_of(np.uint8(RAMP >> 4), SampleFormat=2),
        }
    ),
    "large metadata": lambda: folder(FOUR | {"a/edited.png": with_text(2**21)}),
    "a run in a zip": lambda: archive("zip"),
    "a run in a tar": lambda: archive("gztar"),
    "a run without metrics": lambda: folder(FOUR | RUN),
    "names without the flag": unflagged,
    "numbered folders": lambda: folder({f"{n}/0.png": flat(20 * n) for n in range(12)}),
    "shards": lambda: folder({f"0000{n}/0.png": flat(20 * n) for n in range(2)}),
    "null labels": lambda: listed(None),
    "another letter case": lambda: listed(ROWS, "dataset.JSON"),
    "two lists": lambda: listed(ROWS, "dataset.json", "a/dataset.json"),
    "an image twice": lambda: listed([*ROWS, ["a/0.png", 10], ["b/0.png", 2]]),
    "numbers as text": lambda: listed([[name, str(9 + label)] for name, label in ROWS]),
    "mostly arrays": lambda: folder(FOUR | {f"a/{n}.npy": b"" for n in range(30)}),
    "a 12-bit array": lambda: arrays(np.stack([COLOUR, COLOUR // 2]), ["9", "10"]),
    "an array with a mask": lambda: arrays(np.uint8([np.dstack([RAMP >> 4, RAMP > 2000])] * 2)),
}


def summary(name, **options):
    """The start of the fingerprint and of the pixels' digest, the classes, and the labels."""
    images, _ = prepare(open_source(name, **options), Size(16, 16), 3, labelled=True)
    pixels = hashlib.sha256(images.all().tobytes()).hexdigest()
    return images.fingerprint[:16], pixels[:16], " ".join(images.classes), images.labels.tolist()
