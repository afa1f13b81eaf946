"""A set's classes: from sub-folders, from dataset.json as people write it, and their order."""

import json
import shutil

import numpy as np
import pytest

from relfast.system.errors import UserError
from relfast.system.size import Size
from tests.pictures import flat, prepared, put

ROWS = [["00000/a.png", 1], ["00000/caf\u00e9.png", 0], ["00001/a.png", 0], ["00001/b.png", 1]]


@pytest.fixture
def shards():
    for name, _ in ROWS:
        put(f"set/{name}", flat(99))


def classes(name="set"):
    images, report = prepared(name, Size(16, 16), labelled=True)
    return list(images.classes), images.labels.tolist(), report[1:]


def text(rows=ROWS):
    """With a line for the opening, and then one for each row."""
    return '{"labels": [\n' + ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n]}"


def paths(change):
    return text([[change(name), label] for name, label in ROWS]).encode()


def labels(*values):
    return text([[name, value] for (name, _), value in zip(ROWS, values, strict=True)]).encode()


CLEAN = {
    "BOM": text().encode("utf-8-sig"),
    "UTF-16": text().replace("\n", "\r\n").encode("utf-16"),
    "dict": json.dumps({"labels": dict(ROWS)}).encode(),
    "bare list": json.dumps(ROWS).encode(),
    "other keys": json.dumps({"about": {"labels": None}, "Labels": ROWS, "year": 2020}).encode(),
    "a row twice": text([*ROWS, ["./00000/a.png", "1"]]).encode(),
    "dot": paths(lambda name: f"./{name}"),
    "backslashes": paths(lambda name: ".\\" + name.replace("/", "\\")),
    "two slashes": paths(lambda name: name.replace("/", "//")),
    "absolute": paths(lambda name: f"/home/me/set/{name}"),
    "drive": paths(lambda name: "C:\\Set\\" + name.replace("/", "\\")),
    "wrapped": paths(lambda name: f"set/{name}"),
    "parent": paths(lambda name: f"../set/{name}"),
    "upper case": paths(str.upper),
    "decomposed": paths(lambda name: name.replace("\u00e9", "e\u0301")),
    "floats": labels(1.0, 0.0, 0, 1),
    "mixed": labels("1", 0, "0", 1),
    "one-hot": labels([0, 1], [1.0, 0.0], [0], [1]),
}


@pytest.mark.parametrize("variant", CLEAN)
def test_a_list_as_people_write_it_gives_the_clean_classes(shards, variant):
    put("set/dataset.json", CLEAN[variant])
    assert classes() == (["0", "1"], [1, 0, 0, 1], [])


@pytest.mark.parametrize(
    "name", ["set/dataset.JSON", "set/Dataset.json", "set/meta/dataset.json", "dataset.json"]
)
def test_a_list_is_found_in_any_letter_case_and_folder(shards, name):
    shutil.move("set", "whole/set")
    put(f"whole/{name}", text().encode())
    assert classes(shutil.make_archive("a", "zip", "whole"))[1] == [1, 0, 0, 1]


FAULTY = {
    "line 1: its labels are null": b'{"labels": null}',
    r"line 2: its labels are \[\]": b'{"labels":\n[]}',
    "line 1: its labels are 5": b"5",
    'line 1: it has no "labels"': b'{"name": "flowers"}',
    'line 2: it has "labels" twice': b'{"labels": [],\n"labels": []}',
    "line 1: it is not valid JSON": b"",
    "line [56]: it is not valid JSON.*Remove the comma": text().replace("]\n]", "],\n]").encode(),
    "line 2: it is not valid JSON": text().replace("/", "\\").encode(),
    "line 3: it is not UTF-8": text().encode("cp1252"),
    "line 1: it must hold": b"[" * 100_000,
    "line 4: the class of '00001/a.png' is null": labels(1, 0, None, 1),
    "line 5: the class of '00001/b.png' is 0.5": labels(1, 0, 0, 0.5),
    "line 2: the class of '00000/a.png' is NaN": labels(float("nan"), 0, 0, 1),
    r"line 6: \[0, 1, 2\] is not a pair": text([*ROWS, [0, 1, 2]]).encode(),
    "line 6: '00000/a.png' has the class '2' here and '1' on line 2": text(
        [*ROWS, ["./00000/a.png", 2]]
    ).encode(),
    "line 2: '00000/a.png' has the class '2' here": b'{"labels": {"00000/a.png": 1,\n"00000/a.png": 2}}',
    "line 2: 'a.png' could be '00000/a.png' or '00001/a.png'": paths(lambda name: name[6:]),
    "no row for '00000/a.png' and 3 more; line 2 has '00000/a.jpg'": paths(lambda name: name[:-3] + "jpg"),
}


@pytest.mark.parametrize("message", FAULTY)
def test_a_faulty_list_is_refused_with_its_line_and_matters_only_to_a_conditional_run(shards, message):
    put("set/dataset.json", FAULTY[message])
    assert prepared("set")[0].count == 4
    with pytest.raises(UserError, match=rf"dataset\.json in .*set.*{message}"):
        classes()


def test_two_lists_are_refused_by_name(shards):
    put("set/dataset.json", text().encode())
    put("set/00000/dataset.json", text().encode())
    with pytest.raises(UserError, match=r"both 00000/dataset\.json and dataset\.json"):
        classes()


def test_rows_for_absent_files_are_reported_and_those_for_skipped_ones_do_not_matter(shards):
    put("set/bad.png", b"")
    put("set/dataset.json", text([*ROWS, ["gone.png", 7], ["bad.png", None]]).encode())
    names, _, report = classes()
    assert names == ["0", "1"]
    assert report[0] == "dataset.json lists files that are not there: 1; line 6 has 'gone.png'"


def folders(names):
    for name in names:
        put(f"set/{name}/a.png", flat(99))


@pytest.mark.parametrize(
    "names",
    [
        "00000 00001",
        "00000 01000 extra",
        "000 001",
        "shard-000 shard-001",
        "part_1 part_2",
        "Batch1 Batch2",
        "images_001 images_002",
        "faces-00000-of-00002 faces-00001-of-00002",
        "train val",
        " ".join(f"{number:02x}" for number in range(16)),
    ],
)
def test_folders_that_only_divide_a_set_are_not_its_classes(names):
    folders(names.split())
    with pytest.raises(UserError, match=r"not classes.*dataset\.json"):
        classes()


@pytest.mark.parametrize(
    "names",
    [
        "0 1 2 3 4 5 6 7 8 9 10 11",
        "00 01 02 03 04 05 06 07 08 09 10 11",
        "1990 2000 2010",
        "n01440764 n01443537",
        "class_0 class_1",
        "car ship train",
        "2 10 other",
    ],
)
def test_real_classes_keep_their_names_and_numbers_are_in_numeric_order(names):
    folders(names := names.split())
    assert classes() == (
        names,
        [names.index(name) for name in sorted(names, key=lambda name: name + "/")],
        [],
    )


@pytest.mark.parametrize("kind", [int, str])
def test_a_class_that_is_named_by_a_number_has_that_label(kind):
    numbers = [*range(11, -1, -1)]
    np.savez("set.npz", images=np.full((12, 16, 16), 99, np.uint8), labels=list(map(kind, numbers)))
    for place in range(12):
        put(f"set/{place:02}.png", flat(99))
    put("set/dataset.json", text([[f"{place:02}.png", kind(n)] for place, n in enumerate(numbers)]).encode())
    assert classes("set.npz")[1] == classes()[1] == numbers


def test_folders_that_could_be_classes_or_shards_are_pointed_out():
    folders(f"{number:03}" for number in range(1, 103))
    assert "If they are shards" in classes()[2][0]


def test_classes_that_look_alike_are_pointed_out():
    folders(["1", "01"])
    assert classes()[2] == ["'01' and '1' are taken as two classes"]
