"""How each version reads a set. A run keeps the version that it began with, and so its images and classes."""

from typing import NamedTuple

# Raised, with a new entry in RULES, when the same files would give other images or classes.
DATA_VERSION = 2


class Rules(NamedTuple):
    """The defaults are today's. An older version lists where it differs."""

    version: int = DATA_VERSION
    # A folder with two of these is a run's, and its pictures are no data.
    run_files: tuple[str, ...] = (
        "config.json",
        "metrics.jsonl",
        "reals.png",
        "curves.png",
        "generator.safetensors",
    )
    finds_runs_in_archives: bool = True
    decodes_zip_names: bool = True  # Otherwise a name that is not flagged as UTF-8 is code page 437.
    reads_array_files: bool = True  # Whether a folder's .npy files can be its images.
    reads_heic: bool = True
    most_png_metadata: int = 64 * 2**20
    reads_tones: bool = True  # Otherwise white is the type's largest value, and the tags on tone are ignored.
    checks_labels: bool = True  # Otherwise sub-folders stand in for any list that is not found.
    orders_classes_by_number: bool = True


RULES = {
    1: Rules(
        version=1,
        run_files=("config.json", "metrics.jsonl"),
        finds_runs_in_archives=False,
        decodes_zip_names=False,
        reads_array_files=False,
        reads_heic=False,
        most_png_metadata=2**20,
        reads_tones=False,
        checks_labels=False,
        orders_classes_by_number=False,
    ),
    DATA_VERSION: Rules(),
}
