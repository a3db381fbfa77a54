"""Unpack archives. Only regular files are written, and only inside the target folder."""

import gzip
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from openfold.data.download.listing import is_safe_path
from openfold.errors import InputError
from openfold.files import atomic_write, open_binary

_COPY_BYTES = 1 << 20
_MAX_GZIP_RATIO = 100  # Sequence databases shrink by a factor of about two.
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)


def unpack_tar(archives: Sequence[Path], folder: Path) -> None:
    """Unpack a tar file as it is laid out."""
    (archive,) = archives
    written: set[Path] = set()
    with _removed_if_damaged(archive), open_binary(archive) as stream:
        with tarfile.open(fileobj=stream, mode="r|") as members:
            for member in members:
                _check_member(archive, member.name, member.isfile() or member.isdir())
                if source := members.extractfile(member):
                    _write(source, folder / member.name, member.size)
                    written.add(folder / member.name)
        while stream.read(_COPY_BYTES):  # gzip checks its CRC at the very end.
            pass
    _require_files(archive, len(written))


def unpack_structures(archives: Sequence[Path], folder: Path) -> None:
    """Put the mmCIF files of a zip file, from any depth, side by side in `folder`."""
    (archive,) = archives
    count = 0
    with _removed_if_damaged(archive), zipfile.ZipFile(archive) as members:
        for member in members.infolist():
            _check_member(archive, member.filename, not stat.S_ISLNK(member.external_attr >> 16))
            name = PurePosixPath(member.filename).name
            if name.endswith((".cif", ".cif.gz")) and not name.startswith("."):
                with members.open(member) as source:
                    _write(source, folder / name, member.file_size)
                count += 1
    _require_files(archive, count)


def join_fasta(archives: Sequence[Path], path: Path) -> None:
    """Decompress FASTA files into one."""
    with atomic_write(path, "wb") as target:
        for archive in archives:
            limit = target.tell() + _MAX_GZIP_RATIO * archive.stat().st_size + _COPY_BYTES
            last = b"\n"
            with _removed_if_damaged(archive), open_binary(archive) as source:
                while chunk := source.read(_COPY_BYTES):
                    target.write(chunk)
                    last = chunk[-1:]
                    if target.tell() > limit:
                        raise InputError(f"{archive} unpacks to over {_MAX_GZIP_RATIO}x its size.")
            if last != b"\n":
                target.write(b"\n")


def keep_proteins(archives: Sequence[Path], path: Path) -> None:
    """Copy pdb_seqres.txt without its DNA and RNA."""
    (archive,) = archives
    count, is_protein = 0, False
    with open_binary(archive) as source, atomic_write(path, "wb") as target:
        for line in source:
            if line.startswith(b">"):
                is_protein = b" mol:protein" in line
                count += is_protein
            if is_protein:
                target.write(line)
        if not count:
            raise InputError(f"{archive} has no mol:protein records.")


def _check_member(archive: Path, name: str, is_plain: bool) -> None:
    if not is_plain or not is_safe_path(name):
        raise InputError(
            f"{archive} is not safe to unpack: {name!r} is a link, a device or outside its folder."
        )


def _require_files(archive: Path, count: int) -> None:
    if not count:
        archive.unlink()
        raise InputError(f"{archive.name} held none of the expected files.")


def _write(source: IO[bytes], path: Path, size: int) -> None:
    if path.exists() and path.stat().st_size == size:  # An interrupted run got this far.
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if size > shutil.disk_usage(path.parent).free:
        raise InputError(f"There is no room for the {size:,} bytes of {path}.")
    with atomic_write(path, "wb", durable=size > 100 * _COPY_BYTES) as target:
        shutil.copyfileobj(source, target, _COPY_BYTES)


@contextmanager
def _removed_if_damaged(archive: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        archive.unlink()
        raise InputError(f"{archive} was damaged ({error}) and has been removed.") from error
