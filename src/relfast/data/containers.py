"""Folders and archives, as lists of files that can be opened. Nothing is unpacked onto the disk."""

import contextlib
import lzma
import os
import posixpath
import struct
import tarfile
import threading
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from relfast.data.cache import Cache, stamp
from relfast.data.rules import Rules
from relfast.system.errors import UserError

# zipfile raises RuntimeError for a member that is encrypted, or packed by a method that it lacks.
READ_ERRORS = (
    OSError,
    EOFError,
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    RuntimeError,
)
# What systems and file servers leave among photos: resource forks, thumbnails and deleted files.
_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "Thumbs.db", "desktop.ini"}
_UTF8_FLAG, _UNICODE_PATH_FIELD, _UNIX = 0x800, 0x7075, 3  # From the zip format's APPNOTE.TXT.


class Entry(NamedTuple):
    name: str  # With "/" between folders.
    length: int
    place: int = 0  # Where an archive has it.


def _is_clutter(part: str) -> bool:
    return part in _CLUTTER or (part.startswith(".") and part != "..")


def _visible(entries: Iterable[Entry], rules: Rules) -> list[Entry]:
    """In the order of their names. Where an archive has one twice, the later counts, as in unpacking."""
    named = {}
    for entry in entries:
        parts = [part for part in entry.name.replace("\\", "/").split("/") if part not in ("", ".")]
        if parts and parts[0] != "__MACOSX" and not _is_clutter(parts[-1]):
            named["/".join(parts)] = entry
    # One folder around everything is the one that was packed. It is read whatever its name, as on disk.
    outermost = {name.partition("/")[0] for name in named}
    first = 1 if len(outermost) == 1 else 0
    marks = Counter(posixpath.dirname(name) for name in named if posixpath.basename(name) in rules.run_files)
    runs = {folder for folder, count in marks.items() if count > 1 and rules.finds_runs_in_archives}

    def is_passed_over(name: str) -> bool:
        parts = name.split("/")
        folders = range(first, len(parts) - 1)
        return any(_is_clutter(parts[i]) or (runs and "/".join(parts[: i + 1]) in runs) for i in folders)

    return [named[name]._replace(name=name) for name in sorted(named) if not is_passed_over(name)]


def _name_as_written(member: zipfile.ZipInfo) -> str:
    """zipfile takes a name for code page 437 unless it has a flag that many zip programs leave out."""
    if member.flag_bits & _UTF8_FLAG:
        return member.filename
    raw, extra = member.orig_filename.encode("cp437"), member.extra
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        field, extra = extra[4 : 4 + length], extra[4 + length :]
        # The checksum shows that no other program has renamed the file since.
        if kind == _UNICODE_PATH_FIELD and field[5:] and field[:5] == struct.pack("<BI", 1, zlib.crc32(raw)):
            return field[5:].decode(errors="surrogateescape")
    try:
        return raw.decode(errors="surrogateescape" if member.create_system == _UNIX else "strict")
    except UnicodeDecodeError:
        return member.filename


class Container(ABC):
    entries: list[Entry]
    cache: Cache
    any_order = True

    def __init__(self, path: Path, rules: Rules) -> None:
        self.path, self.rules = path, rules
        self.notes: list[str] = []

    @abstractmethod
    def open(self, entry: Entry) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Any thread may call it."""


class Folder(Container):
    def __init__(self, path: Path, writable: bool, rules: Rules) -> None:
        super().__init__(path, rules)
        found = sorted(self._walk())
        self.entries = [Entry(name, state[0]) for name, state in found]
        self.cache = Cache(str(path), found, writable, rules.version)

    def _walk(self) -> Iterator[tuple[str, tuple[int, int, int]]]:
        seen, folders = set(), [""]
        links: list[str] = []
        while folders or links:
            # Real folders come first, so that a second way to one is the one that is left out.
            prefix = folders.pop() if folders else links.pop()
            try:
                status = os.stat(self.path / prefix)
                if (status.st_dev, status.st_ino) in seen:
                    self.notes.append(f"{prefix!r} links to a folder that is already read, and is read once")
                    continue
                seen.add((status.st_dev, status.st_ino))
                children = sorted(os.scandir(self.path / prefix), key=lambda child: child.name, reverse=True)
            except OSError as error:
                if not prefix:
                    raise
                self.notes.append(f"{prefix!r} cannot be read: {error.strerror}")
                continue
            # A run's own pictures are no data for it.
            if prefix and sum(child.name in self.rules.run_files for child in children) > 1:
                continue
            for child in (child for child in children if not _is_clutter(child.name)):
                try:
                    state = stamp(child.stat())
                    if child.is_dir():
                        (links if child.is_symlink() else folders).append(f"{prefix}{child.name}/")
                    elif child.is_file():
                        yield prefix + child.name, state
                except OSError as error:
                    self.notes.append(f"{prefix + child.name!r} cannot be read: {error.strerror}")

    def open(self, entry: Entry) -> IO[bytes]:
        return open(os.path.join(self.path, entry.name), "rb", buffering=0)


class OneFile(Container):
    def __init__(self, path: Path, rules: Rules) -> None:
        super().__init__(path, rules)
        self.entries = [Entry(path.name, path.stat().st_size)]
        self.cache = Cache(str(path), None, writable=False, version=rules.version)

    def open(self, entry: Entry) -> IO[bytes]:
        return self.path.open("rb")


class _Archive(Container):
    def __init__(self, path: Path, writable: bool, rules: Rules) -> None:
        super().__init__(path, rules)
        self.cache = Cache(str(path), stamp(path.stat()), writable, rules.version)
        self._turn = threading.Lock()


class Zip(_Archive):
    def __init__(self, path: Path, writable: bool, rules: Rules) -> None:
        super().__init__(path, writable, rules)
        self._handle = zipfile.ZipFile(path)
        entries = (
            Entry(
                _name_as_written(member) if rules.decodes_zip_names else member.filename, member.file_size, i
            )
            for i, member in enumerate(self._handle.infolist())
            if not member.is_dir()
        )
        self.entries = _visible(entries, rules)

    @contextlib.contextmanager
    def open(self, entry: Entry) -> Iterator[IO[bytes]]:
        # zipfile locks its reads, but not its count of open members.
        with self._turn:
            stream = self._handle.open(self._handle.infolist()[entry.place])
        try:
            yield stream
        finally:
            with self._turn:
                stream.close()


class Tar(_Archive):
    def __init__(self, path: Path, writable: bool, rules: Rules) -> None:
        super().__init__(path, writable, rules)
        self._handle = tarfile.open(path)  # noqa: SIM115 - It is read for as long as the run lasts.
        # To go back in a compressed one is to unpack it from its start.
        self.any_order = not hasattr(self._handle.fileobj, "_buffer")
        entries, self.notes = self.cache.remembered(
            "listing", lambda: (_visible(self._members(), rules), self.notes)
        )
        self.entries = [Entry(*entry) for entry in entries]

    def _members(self) -> Iterator[Entry]:
        with tarfile.open(self.path) as archive:
            for member in archive:
                if member.isfile():
                    yield Entry(member.name, member.size, member.offset_data)
                elif member.issym() or member.islnk():
                    self.notes.append(f"{member.name!r} is a link, and is not followed")
            # tarfile takes a header that is missing or damaged for the end, which is really a block of zeros.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end")
            while archive.fileobj.read(2**20):  # A compressed file's checksum comes last.
                pass

    @contextlib.contextmanager
    def open(self, entry: Entry) -> Iterator[IO[bytes]]:
        member = tarfile.TarInfo(entry.name)
        member.size, member.offset_data = entry.length, entry.place
        # Its members share one position in the file.
        with self._turn, self._handle.extractfile(member) as stream:  # type: ignore[union-attr]
            yield stream


def archive_kind(path: Path) -> type[_Archive] | None:
    if path.suffix.lower() in (".zip", ".cbz"):
        return Zip
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    return Tar if suffixes & {".tar", ".tgz", ".tbz2", ".txz"} else None


def open_container(path: Path, writable: bool, rules: Rules) -> Container:
    if path.is_dir():
        return Folder(path, writable, rules)
    if not (kind := archive_kind(path)):
        raise UserError(f"{path} is not a folder, a zip or tar archive, or a .npy or .npz file")
    try:
        return kind(path, writable, rules)
    except PermissionError:
        raise
    except (*READ_ERRORS, UnicodeDecodeError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise UserError(f"cannot read {path}: it is damaged or cut short ({cause})") from None
