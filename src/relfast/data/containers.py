"""Folders and archives, as lists of files that can be opened. Nothing is unpacked onto the disk."""

import lzma
import os
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from relfast.data.cache import Cache, stamp
from relfast.errors import UserError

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


class Entry(NamedTuple):
    name: str  # With "/" between folders.
    length: int
    place: int = 0  # Where an archive has it.


def _is_clutter(part: str) -> bool:
    return part in _CLUTTER or (part.startswith(".") and part != "..")


def _visible(entries: Iterator[Entry]) -> list[Entry]:
    """In the order of their names. Where an archive has one twice, the later counts, as in unpacking."""
    named = {}
    for entry in entries:
        parts = [part for part in entry.name.replace("\\", "/").split("/") if part not in ("", ".")]
        if parts and not any(map(_is_clutter, parts)):
            named["/".join(parts)] = entry
    return [named[name]._replace(name=name) for name in sorted(named)]


class Container(ABC):
    entries: list[Entry]
    cache: Cache
    any_order = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notes: list[str] = []

    @abstractmethod
    def open(self, entry: Entry) -> IO[bytes]: ...


class Folder(Container):
    def __init__(self, path: Path, writable: bool) -> None:
        super().__init__(path)
        found = sorted(self._walk())
        self.entries = [Entry(name, state[0]) for name, state in found]
        self.cache = Cache(str(path), found, writable)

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
            if prefix and {"config.json", "metrics.jsonl"} <= {child.name for child in children}:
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


class _Archive(Container):
    def __init__(self, path: Path, writable: bool) -> None:
        super().__init__(path)
        self.cache = Cache(str(path), stamp(path.stat()), writable)
        self._handles: dict[int, Any] = {}

    @abstractmethod
    def _new_handle(self) -> Any: ...

    @property
    def _handle(self) -> Any:
        """One for each process, as a forked one would share its position in the file."""
        if os.getpid() not in self._handles:
            self._handles[os.getpid()] = self._new_handle()
        return self._handles[os.getpid()]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handles": {}}


class Zip(_Archive):
    def __init__(self, path: Path, writable: bool) -> None:
        super().__init__(path, writable)
        members = enumerate(self._handle.infolist())
        self.entries = _visible(Entry(m.filename, m.file_size, i) for i, m in members if not m.is_dir())

    def _new_handle(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self.path)

    def open(self, entry: Entry) -> IO[bytes]:
        return self._handle.open(self._handle.infolist()[entry.place])


class Tar(_Archive):
    def __init__(self, path: Path, writable: bool) -> None:
        super().__init__(path, writable)
        # To go back in a compressed one is to unpack it from its start.
        self.any_order = not hasattr(self._handle.fileobj, "_buffer")
        entries, self.notes = self.cache.remembered(
            "listing", lambda: (_visible(self._members()), self.notes)
        )
        self.entries = [Entry(*entry) for entry in entries]

    def _members(self) -> Iterator[Entry]:
        with self._new_handle() as archive:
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

    def _new_handle(self) -> tarfile.TarFile:
        return tarfile.open(self.path)

    def open(self, entry: Entry) -> IO[bytes]:
        member = tarfile.TarInfo(entry.name)
        member.size, member.offset_data = entry.length, entry.place
        return self._handle.extractfile(member)


def open_container(path: Path, writable: bool) -> Container:
    if path.is_dir():
        return Folder(path, writable)
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    kind: type[_Archive]
    if path.suffix.lower() in (".zip", ".cbz"):
        kind = Zip
    elif suffixes & {".tar", ".tgz", ".tbz2", ".txz"}:
        kind = Tar
    else:
        raise UserError(f"{path} is not a folder, a zip or tar archive, or a .npy or .npz file")
    try:
        return kind(path, writable)
    except PermissionError:
        raise
    except (*READ_ERRORS, UnicodeDecodeError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise UserError(f"cannot read {path}: it is damaged or cut short ({cause})") from None
