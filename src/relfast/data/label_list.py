"""Reads `dataset.json`, StyleGAN's list of [file, class], as people and their scripts write it."""

import functools
import json
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from relfast.data.source import Labels
from relfast.system.errors import UserError

NAME = "dataset.json"
_FORM = '{"labels": [[file, class], ...]}'
_OR_DELETE = "Mend it, or delete it to take the classes from sub-folders"
_SEPARATORS, _DECODER = re.compile(r"[\s,:]*"), json.JSONDecoder()


class _Row(NamedTuple):
    start: int  # In the text.
    path: str
    label: Any


def is_list(name: str) -> bool:
    return posixpath.basename(name).lower() == NAME


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."


def _members(text: str, start: int) -> Iterator[tuple[int, Any]]:
    """Each value in the array that opens at `start`, with its place. An object's keys count as values."""
    start += 1
    while text[start := _SEPARATORS.match(text, start).end()] not in "]}":  # type: ignore[union-attr]
        value, end = _DECODER.raw_decode(text, start)
        yield start, value
        start = end


def _class_name(label: Any) -> str | None:
    """The same for 1, 1.0, "1", [1] and [0, 1]."""
    if isinstance(label, list) and len(label) == 1:
        label = label[0]
    elif isinstance(label, list) and label.count(1) == 1 and label.count(0) == len(label) - 1:
        label = label.index(1)
    if isinstance(label, str):
        return label.strip() or None
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return str(int(label))
    return None


def _folded(path: str) -> list[str]:
    """A path's parts, without what Windows and macOS take to be no difference."""
    return [part for part in unicodedata.normalize("NFC", path.strip()).casefold().split("/") if part]


class _Finder:
    """The files that a path in the list can mean."""

    def __init__(self, files: Sequence[str], folder: str) -> None:
        self._files, self._folder = set(files), folder

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in sorted(self._files):
            parts = _folded(name)
            for first in range(len(parts)):
                found["/".join(parts[first:])].append(name)
        return found

    def find(self, path: str) -> list[str]:
        if (as_written := posixpath.join(self._folder, path)) in self._files:
            return [as_written]
        path = posixpath.normpath(path.replace("\\", "/"))
        # An absolute path, or one from another folder, begins with parts that the set does not have.
        parts = path.split("/")
        for first in range(len(parts)):
            whole = posixpath.normpath(posixpath.join(self._folder, *parts[first:]))
            if whole in self._files:
                return [whole]
            folded = _folded(whole)
            candidates = self._by_ending.get("/".join(folded), [])
            if alike := [name for name in candidates if _folded(name) == folded]:
                return alike
            # Or it lacks some, as when the images have been moved into a folder.
            if first == 0 and (deeper := self._by_ending.get("/".join(_folded(path)))):
                return deeper
        return []


class LabelList:
    def __init__(self, data: bytes, name: str, source_name: str) -> None:
        self._name, self._where = name, f"{name} in {source_name}"
        encoding = json.detect_encoding(data)
        self._text = data.decode(encoding, "replace")
        try:
            json.loads(data.decode(encoding))
        except UnicodeDecodeError:
            raise self._error(self._text.find("\ufffd"), "it is not UTF-8. Save it as UTF-8") from None
        except json.JSONDecodeError as error:
            cause = f"it is not valid JSON ({error.msg}, at column {error.colno})"
            if self._text[: error.pos + 1].rstrip("]}").rstrip().endswith(","):
                cause += ". Remove the comma after the last item"
            raise self._error(error.pos, cause) from None
        except (RecursionError, ValueError):
            raise self._error(0, f"it must hold {_FORM}") from None

    def _line(self, place: int) -> int:
        return self._text.count("\n", 0, place) + 1

    def _error(self, place: int, cause: str) -> UserError:
        return UserError(f"{self._where}, line {self._line(place)}: {cause}")

    def _list_start(self) -> int:
        text = self._text
        start = len(text) - len(text.lstrip())
        if text[start] == "{":
            members = list(_members(text, start))
            pairs = zip(members[::2], members[1::2], strict=True)
            starts = [place for (_, key), (place, _) in pairs if key.lower() == "labels"]
            if not starts:
                raise self._error(start, f'it has no "labels", as in {_FORM}. {_OR_DELETE}')
            if len(starts) > 1:
                raise self._error(starts[1], 'it has "labels" twice. Make them one list')
            start = starts[0]
        if text[start] not in "[{" or not next(_members(text, start), None):
            value = _shown(_DECODER.raw_decode(text, start)[0])
            raise self._error(start, f"its labels are {value}, and --conditional needs {_FORM}. {_OR_DELETE}")
        return start

    def _rows(self) -> Iterator[_Row]:
        start = self._list_start()
        members = _members(self._text, start)
        for place, row in members:
            if self._text[start] == "{":
                row = [row, next(members)[1]]
            if not (isinstance(row, list) and len(row) == 2 and isinstance(row[0], str)):
                raise self._error(
                    place, f"{_shown(row)} is not a pair of a file and its class, [file, class]"
                )
            yield _Row(place, *row)

    def labels(self, images: Sequence[str], files: Sequence[str]) -> Labels:
        """The classes of `images`. `files` has those that were skipped as well, whose rows do not matter."""
        finder, wanted = _Finder(files, posixpath.dirname(self._name)), set(images)
        found: dict[str, tuple[str, _Row]] = {}
        unmatched = []
        for row in self._rows():
            names = finder.find(row.path)
            if len(names) > 1:
                raise self._error(
                    row.start, f"{row.path!r} could be {names[0]!r} or {names[1]!r}. Give its whole path"
                )
            if not names:
                unmatched.append(row)
            elif names[0] in wanted:
                if (label := _class_name(row.label)) is None:
                    raise self._error(
                        row.start,
                        f"the class of {row.path!r} is {_shown(row.label)}. Give it a whole number or a name",
                    )
                earlier, first = found.setdefault(names[0], (label, row))
                if earlier != label:
                    raise self._error(
                        row.start,
                        f"{names[0]!r} has the class {label!r} here and {earlier!r} on line "
                        f"{self._line(first.start)}. Keep one",
                    )
        stray = f"line {self._line(unmatched[0].start)} has {unmatched[0].path!r}" if unmatched else ""
        if missing := [name for name in images if name not in found]:
            others = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
            hint = f"; {stray}, which is not there" if stray else ""
            raise UserError(
                f"--conditional needs a class for each image, and {self._where} has no row for "
                f"{missing[0]!r}{others}{hint}"
            )
        notes = [f"{self._name} lists files that are not there: {len(unmatched):,}; {stray}"] if stray else []
        return Labels([found[name][0] for name in images], notes)
