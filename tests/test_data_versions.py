"""A run that began with data version 1 keeps its images, pixels, order and classes."""

import contextlib

import pytest

from relfast.system.errors import UserError
from tests.old_sets import SETS, summary

# What `summary` gives with the code of the release bdd5ad4. These are never edited.
RELEASED = {
    "tones": ("0d243d4c2bcd40c0", "3e56e429014df47d", "a b", [0, 0, 0, 1, 1, 1]),
    "large metadata": ("ae743d77880bcaf6", "a865fea52e184643", "a b", [0, 0, 1, 1]),
    "a run in a zip": ("5b691f0ef7158e7e", "35f2bd42de47e93e", "a b run", [0, 0, 1, 1, 2]),
    "a run in a tar": ("5b691f0ef7158e7e", "35f2bd42de47e93e", "a b run", [0, 0, 1, 1, 2]),
    "a run without metrics": ("5b691f0ef7158e7e", "35f2bd42de47e93e", "a b run", [0, 0, 1, 1, 2]),
    "names without the flag": ("394c9f9e3a48234b", "96fc3a0a350a8f3e", "b τî½ ├⌐ ╤Å", [0, 1, 2, 3]),
    "numbered folders": (
        "96f72452b2a56b2c",
        "a84611ed49402411",
        "0 1 10 11 2 3 4 5 6 7 8 9",
        [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11],
    ),
    "shards": ("a1c20bde4cff1ac3", "4532ee49b595ed56", "00000 00001", [0, 1]),
    "null labels": ("ae743d77880bcaf6", "a865fea52e184643", "a b", [0, 0, 1, 1]),
    "another letter case": ("ae743d77880bcaf6", "a865fea52e184643", "a b", [0, 0, 1, 1]),
    "two lists": ("ae743d77880bcaf6", "a865fea52e184643", "a b", [0, 0, 1, 1]),
    "an image twice": ("8356b86b56b8b708", "a865fea52e184643", "1 2 10", [2, 0, 1, 0]),
    "numbers as text": ("53a7ce9f3affdf24", "a865fea52e184643", "10 9", [1, 0, 1, 0]),
    "mostly arrays": ("ae743d77880bcaf6", "a865fea52e184643", "a b", [0, 0, 1, 1]),
    "a 12-bit array": ("e4ef2cd53bade6ed", "4a69638cbb33a809", "10 9", [1, 0]),
    "an array with a mask": ("40abb0505dc6af0b", "ec7a6e2d0669362d", "a b", [0, 1]),
}


@pytest.mark.parametrize("case", SETS)
def test_version_1_reads_a_set_as_its_release_did_whatever_the_cache_holds(case):
    name, today = SETS[case](), None
    with contextlib.suppress(UserError):
        today = summary(name)
    assert summary(name, version=1) == RELEASED[case]
    assert today != RELEASED[case]


@pytest.mark.parametrize("case", ["tones", "a 12-bit array", "an array with a mask"])
def test_other_pixels_from_the_same_files_have_another_fingerprint(case):
    fingerprint, pixels, *_ = summary(SETS[case]())
    assert pixels != RELEASED[case][1]
    assert fingerprint != RELEASED[case][0]
