"""The classes of the images in a folder or an archive, and the order of any set's classes."""

import json
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath

from relfast.data import label_list
from relfast.data.containers import READ_ERRORS, Container, Entry
from relfast.data.image_file import MOST_BYTES
from relfast.data.rules import Rules
from relfast.data.source import Labels
from relfast.system.errors import UserError

_SPLIT = r"(train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?)"
_SPLIT_NAME = re.compile(rf"(seg_)?{_SPLIT}([-_ ]?(set|data|images))?(20\d\d)?", re.IGNORECASE)
_PART = rf"(shard|part|partition|chunk|batch|split|fold|subset|block|vol|volume|images?|imgs?|data|{_SPLIT})"
_SHARD_NAME = re.compile(
    rf"(.*[-_. ])?{_PART}[-_.= ]*\d+|.*\d[-_]of[-_]\d+|\d{{4,}}[-_]\d{{4,}}0|\d{{4,}}[-_]\d+999",
    re.IGNORECASE,
)
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,100}")


def numbered(labels: Sequence[int | str], rules: Rules) -> tuple[list[str], list[int]]:
    """The classes' names in order, and each label's place among them."""
    if rules.orders_classes_by_number:
        # macOS stores an accent apart from its letter, and keyboards type the two as one.
        names = {label: unicodedata.normalize("NFC", str(label)) for label in set(labels)}
        ordered = sorted(
            set(names.values()),
            key=lambda name: (0, int(name), name) if _WHOLE_NUMBER.fullmatch(name) else (1, 0, name),
        )
    else:
        names = {label: str(label) for label in sorted(set(labels))}
        ordered = list(names.values())
    places = {name: place for place, name in enumerate(ordered)}
    return ordered, [places[names[label]] for label in labels]


def _shards(folders: Sequence[str]) -> list[str]:
    """Those that are named as tools name the pieces of one set."""
    if len(folders) > 10 and all(re.fullmatch("[0-9a-f]{2}", name) for name in folders):
        # The first two digits of each file's hash.
        return [] if all(map(str.isdecimal, folders)) else list(folders)
    numbers = [name for name in folders if name.isdecimal() and len(name) >= 3]
    # A hundred classes or more need three digits. Otherwise, so many zeros leave room for more shards.
    is_padded = any(name.startswith("0") and (len(name) > 3 or len(numbers) < 100) for name in numbers)
    return [name for name in folders if _SHARD_NAME.fullmatch(name)] + (numbers if is_padded else [])


def _check_folders(folders: Sequence[str], place: str) -> list[str]:
    """Refuse folders that only divide a set. The result is the report's lines."""
    listed = f"List each image's class in a {label_list.NAME}"
    splits, shards = [name for name in folders if _SPLIT_NAME.fullmatch(name)], _shards(folders)
    if len(splits) > 1:
        raise UserError(
            f"{splits[0]!r} and {splits[1]!r} in {place} are splits of a set, not classes. "
            f"{listed}, or give --data one split"
        )
    if len(shards) > 1 and len(shards) >= len(folders) / 2:
        raise UserError(
            f"the sub-folders of {place} are named like shards ({shards[0]!r}, {shards[1]!r}), not classes. "
            f"{listed}, or leave out --conditional. If they are classes, name them 0, 1, 2 or by words"
        )
    if all(name.isdecimal() and len(name) == 3 for name in folders) and folders[0].startswith("0"):
        return ["the numbered sub-folders are taken as classes. If they are shards, leave out --conditional"]
    return []


def _from_folders(container: Container, images: Sequence[str]) -> Labels:
    # An archive often wraps everything in one folder.
    depth = len(PurePosixPath(posixpath.commonpath([posixpath.dirname(name) for name in images])).parts)
    for name in images:
        if name.count("/") <= depth:
            raise UserError(
                f"--conditional needs a class for each image, and {name!r} in {container.path} "
                "is not in a class's sub-folder"
            )
    labels = [name.split("/")[depth] for name in images]
    checks = container.rules.checks_labels
    return Labels(labels, _check_folders(sorted(set(labels)), str(container.path)) if checks else [])


def _read(container: Container, entry: Entry) -> bytes:
    if entry.length > MOST_BYTES:
        raise UserError(f"{entry.name} in {container.path} is larger than {MOST_BYTES >> 30} GiB")
    try:
        with container.open(entry) as stream:
            return stream.read()
    except READ_ERRORS as error:
        raise UserError(f"cannot read {entry.name} in {container.path}: {error}") from None


def _unchecked(container: Container, images: Sequence[str]) -> Labels:
    """Only a lone list counts, under its exact name, and an image's last row is the one that holds."""
    lists = [entry for entry in container.entries if posixpath.basename(entry.name) == label_list.NAME]
    try:
        if len(lists) != 1 or not (rows := json.loads(_read(container, lists[0]))["labels"]):
            return _from_folders(container, images)
        folder = posixpath.dirname(lists[0].name)
        labels = {posixpath.join(folder, path.replace("\\", "/")): label for path, label in rows}
        if {type(label) for label in labels.values()} in ({int}, {str}):
            return Labels([labels[name] for name in images])
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise UserError(
        f"{lists[0].name} in {container.path} no longer gives the classes that the run began with"
    )


def of_files(container: Container, images: Sequence[str]) -> Labels:
    """From the set's list if it has one, and otherwise from its sub-folders."""
    if not container.rules.checks_labels:
        return _unchecked(container, images)
    lists = [entry for entry in container.entries if label_list.is_list(entry.name)]
    if not lists:
        return _from_folders(container, images)
    if len(lists) > 1:
        raise UserError(
            f"{container.path} has both {lists[0].name} and {lists[1].name}, whose classes need not be "
            "the same ones. Keep one list, with a row for each image"
        )
    listed = label_list.LabelList(_read(container, lists[0]), lists[0].name, str(container.path))
    return listed.labels(images, [entry.name for entry in container.entries])
