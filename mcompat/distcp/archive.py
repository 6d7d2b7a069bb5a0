"""What `torch.save` writes: an uncompressed zip that holds a pickle and the bytes of each tensor."""

from __future__ import annotations

import io
import math
import os
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from mcompat.distcp import pickles
from mcompat.distcp.pickles import Storage, Symbol
from mcompat.errors import UnsupportedError, UsageError

_PIECE = 256 * 1024  # stays in the processor's cache between the read, the checksum and the write
_PICKLE = "data.pkl"
_TENSOR = "torch._utils._rebuild_tensor_v2"
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field


class Extent(NamedTuple):
    """A range of bytes in a file."""

    path: Path
    offset: int
    length: int

    @classmethod
    def whole(cls, path: Path) -> Extent:
        return cls(path, 0, path.stat().st_size)

    def __str__(self) -> str:
        return f"{self.path} at byte {self.offset}" if self.offset else str(self.path)

    def pieces(self, size: int = _PIECE) -> Iterator[bytes]:
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.offset)
            left = self.length
            while left:
                piece = file.read(min(left, size))
                if not piece:
                    raise self._truncated()
                left -= len(piece)
                yield piece

    def read(self) -> bytes:
        return b"".join(self.pieces(self.length))

    def read_into(self, target: memoryview) -> None:
        with io.BufferedReader(io.FileIO(self.path), 1024) as file:  # it reads on until it has everything
            file.seek(self.offset)
            if file.readinto(target) != self.length:
                raise self._truncated()

    def _truncated(self) -> UsageError:
        return UsageError(f"{self.path} is truncated: it ends before byte {self.offset + self.length}")


class _Window(io.RawIOBase):
    """The part of a file from `start` on, as a file of its own: a zip's offsets count from its first byte."""

    def __init__(self, file: IO[bytes], start: int, length: int = 0) -> None:
        self._file, self._start, self._length = file, start, length

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell() - self._start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self._length}[whence]
        if position < 0:
            raise OSError("the archive is too short")
        return self._file.seek(self._start + position) - self._start

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self.tell(), 0)
        return self._file.read(left if size < 0 else min(size, left))

    def write(self, data: Any) -> int:
        return self._file.write(data)


@dataclass
class Archive:
    source: Extent
    value: Any  # a tree of plain values and symbols
    names: set[str]
    members: dict[str, Extent]  # all but the pickle

    def tensor_bytes(self, tensor: Any) -> Extent:
        """Where the elements of one of this archive's tensors lie."""
        if not (isinstance(tensor, Symbol) and tensor.name == _TENSOR):
            raise UnsupportedError(f"{self.source} does not hold an ordinary tensor")
        storage, first, shape, strides = tensor.args[:4]
        if any(size > 1 and got != wanted for size, got, wanted in zip(shape, strides, strides_of(shape), strict=True)):
            raise UnsupportedError(f"{self.source} holds a tensor that is not contiguous")
        member = self.members.get(f"data/{storage.member}")
        if member is None or first + math.prod(shape) > storage.numel or member.length % max(storage.numel, 1):
            raise UsageError(f"{self.source} is damaged: a tensor's bytes are missing")
        width = member.length // max(storage.numel, 1)
        return Extent(member.path, member.offset + first * width, math.prod(shape) * width)

    def number(self, value: Any) -> Any:
        """A float32 scalar, such as Adam's step count, as a number. Any other value is returned as it is."""
        if isinstance(value, Symbol) and value.name == _TENSOR and value.args[0].kind.name == "torch.FloatStorage":
            return struct.unpack("<f", self.tensor_bytes(value).read()[:4])[0]
        return value


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def read(source: Extent) -> Archive:
    """Parse the pickle and find the other members. No tensor's bytes are read."""
    members = {}
    with open(source.path, "rb", buffering=0) as file:
        try:
            with zipfile.ZipFile(_Window(file, source.offset, source.length)) as listing:
                for member in listing.infolist():
                    if member.compress_type != zipfile.ZIP_STORED:
                        raise UnsupportedError(f"{source} is compressed, which torch.save never does")
                    start = file.seek(source.offset + member.header_offset) + _LOCAL_HEADER.size
                    start += sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
                    members[member.filename.partition("/")[2]] = Extent(source.path, start, member.file_size)
            data = members.pop(_PICKLE).read()
        except (zipfile.BadZipFile, KeyError, OSError, ValueError, struct.error) as error:
            raise UsageError(f"{source} is truncated, or torch.save did not write it: {error}") from error
    return Archive(source, *pickles.loads(data, source), members)


def verify(source: Extent, name: str, with_data: bool) -> bool:
    """Check an archive's layout and checksums, without unpickling. Returns False if torch was told to write none."""
    with open(source.path, "rb") as file:
        try:
            with zipfile.ZipFile(_Window(file, source.offset, source.length)) as listing:
                has_checksums = any(member.CRC for member in listing.infolist())
                for member in listing.infolist():
                    is_read = has_checksums and (with_data or "/data/" not in member.filename)
                    with listing.open(member) as stream:  # which compares its two headers, and at its end the checksum
                        while is_read and stream.read(_PIECE):
                            pass
        except (zipfile.BadZipFile, EOFError, OSError, ValueError, NotImplementedError, RuntimeError) as error:
            raise UsageError(f"{source} is damaged, where it holds {name}: {error}") from error
    return has_checksums


def write(file: IO[bytes], value: Any, members: Mapping[str, tuple[int, Iterable[bytes]]]) -> None:
    """Append an archive to `file`. Each member is given as its length and its pieces."""
    data = pickles.dumps(value, protocol=2)  # the only protocol that `weights_only` reads
    with zipfile.ZipFile(_Window(file, file.tell()), "w") as listing:
        for name, (length, pieces) in {_PICKLE: (len(data), [data]), **members}.items():
            member = zipfile.ZipInfo(f"archive/{name}")
            member.file_size = length
            with listing.open(member, "w") as stream:
                for piece in pieces:
                    stream.write(piece)


def portable_members(archive: Archive) -> dict[str, tuple[int, Iterable[bytes]]]:
    """The members for a rewritten copy. Those left out promise an alignment that only torch's writer keeps."""
    return {
        name: (extent.length, extent.pieces())
        for name, extent in archive.members.items()
        if name not in (".format_version", ".storage_alignment")
    }


def reshaped(tensor: Symbol, shape: tuple[int, ...]) -> Symbol:
    """A tensor of the same type as `tensor` whose elements are the whole of the member `data/0`."""
    storage = Storage("storage", tensor.args[0].kind, "0", "cpu", math.prod(shape))
    return type(tensor)(storage, 0, shape, strides_of(shape), *tensor.args[4:])
