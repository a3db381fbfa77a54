"""Unpack archives. Nothing is written outside the target folder, and no link leads out of it."""

import errno
import lzma
import shutil
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from openfold.data.download.links import MAX_PATH_BYTES, Links
from openfold.data.download.listing import is_safe_path
from openfold.data.download.tars import TAR_DAMAGE, tar_members
from openfold.data.download.transfer import link_or_copy
from openfold.errors import InputError
from openfold.files import atomic_write, open_binary

_COPY_BYTES = 1 << 20
_MAX_GZIP_RATIO = 100  # Sequence databases shrink by a factor of about two.
_ZIP_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError),
    *(NotImplementedError, RuntimeError, ValueError, OverflowError),
)
_NAME_FAULTS = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)


def unpack_tar(archives: Sequence[Path], folder: Path) -> None:
    """Unpack a tar file as it is laid out. Links come last, so that no file goes through one."""
    (archive,) = archives
    written: set[PurePosixPath] = set()
    links = Links(archive)
    with _removed_if_damaged(archive):
        for member, source in tar_members(archive):
            name = _member_path(archive, member.name, member.isdir())
            if member.issym() or member.islnk():
                links.add(name, member.linkname, is_hard=member.islnk())
            elif source:
                _write(source, folder / name, member.size)
                written.add(name)
            elif not member.isdir():
                raise InputError(f"{archive} is not safe to unpack: {member.name!r} is a device.")
        links.create(folder, written)
    _require_files(archive, len(written))


def unpack_structures(archives: Sequence[Path], folder: Path) -> None:
    """Put the mmCIF files of a zip file, from any depth, side by side in `folder`."""
    (archive,) = archives
    written: set[PurePosixPath] = set()
    links = Links(archive)
    with _removed_if_damaged(archive, _ZIP_DAMAGE), zipfile.ZipFile(archive) as members:
        for member in members.infolist():
            name = _member_path(archive, member.filename, member.filename.endswith("/"))
            if stat.S_ISLNK(member.external_attr >> 16):
                with members.open(member) as source:
                    links.add(name, source.read(MAX_PATH_BYTES + 1).decode(errors="replace"))
            elif _is_structure(name):
                with members.open(member) as source:
                    _write(source, folder / name.name, member.file_size)
                written.add(name)
        for name, target in links.targets().items():
            if _is_structure(name) and target in written and not (folder / name.name).exists():
                link_or_copy(folder / target.name, folder / name.name)
    _require_files(archive, len(written))


def _is_structure(path: PurePosixPath) -> bool:
    return path.name.endswith((".cif", ".cif.gz")) and not path.name.startswith(".")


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
    with (
        _removed_if_damaged(archive),
        open_binary(archive) as source,
        atomic_write(path, "wb") as target,
    ):
        for line in iter(partial(source.readline, _COPY_BYTES), b""):
            if line.startswith(b">"):
                is_protein = b" mol:protein" in line
                count += is_protein
            if is_protein:
                target.write(line)
        if not count:
            raise InputError(f"{archive} has no mol:protein records.")


def _member_path(archive: Path, name: str, is_folder: bool) -> PurePosixPath:
    path = PurePosixPath(name)
    if not is_safe_path(name) or not (path.parts or is_folder):
        raise InputError(f"{archive} is not safe to unpack: {name[:200]!r} is outside its folder.")
    if len(name) > MAX_PATH_BYTES:
        raise InputError(f"{archive} holds a name of over {MAX_PATH_BYTES:,} characters.")
    return path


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
def _removed_if_damaged(
    archive: Path, damage: tuple[type[Exception], ...] = TAR_DAMAGE
) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        code = getattr(error, "errno", None)
        if code in _NAME_FAULTS:
            raise InputError(f"{archive} holds a name that cannot be used: {error}") from error
        # A full or failing disk is no fault of the archive. EINVAL is a seek to a wrong offset.
        if not isinstance(error, damage) or code not in (None, errno.EINVAL):
            raise
        archive.unlink()
        raise InputError(f"{archive} was damaged ({error}) and has been removed.") from error
