import gzip
import tarfile

import pytest

from openfold.data.download.unpack import join_fasta, unpack_structures, unpack_tar
from openfold.errors import InputError
from tests.data.download.public_data import tar, zipped


def link(kind):
    header = tarfile.TarInfo("link")
    header.type, header.linkname = kind, "../outside"
    return header


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "archive"


@pytest.mark.parametrize("case", ["parent", "absolute", "symlink", "hard link", "zip"])
def test_nothing_is_written_outside_the_folder(archive, tmp_path, case):
    member = {
        "absolute": str(tmp_path / "outside"),
        "symlink": link(tarfile.SYMTYPE),
        "hard link": link(tarfile.LNKTYPE),
    }.get(case, "../outside.cif")
    pack, unpack = (zipped, unpack_structures) if case == "zip" else (tar, unpack_tar)
    archive.write_bytes(pack({member: b""}))
    with pytest.raises(InputError, match="not safe to unpack"):
        unpack([archive], tmp_path / "out")
    assert list(tmp_path.iterdir()) == [archive]


@pytest.mark.parametrize(
    ("content", "unpack"),
    [
        (tar({"a": bytes(range(256)) * 99})[:-30], unpack_tar),
        (tar({"a": b"text"})[:-8] + bytes(8), unpack_tar),
        (zipped({"a.cif": b"text"}).replace(b"text", b"next"), unpack_structures),
        (gzip.compress(b">a\nMKV\n")[:-4], join_fasta),
    ],
    ids=["cut tar", "tar checksum", "zip checksum", "cut gzip"],
)
def test_a_damaged_archive_is_removed_so_that_it_is_fetched_again(
    archive, tmp_path, content, unpack
):
    archive.write_bytes(content)
    with pytest.raises(InputError, match="was damaged"):
        unpack([archive], tmp_path / "out")
    assert not archive.exists()


def test_an_archive_without_files_is_an_error(archive, tmp_path):
    archive.write_bytes(zipped({"README": b"moved"}))
    with pytest.raises(InputError, match="none of the expected files"):
        unpack_structures([archive], tmp_path / "out")


def test_a_decompression_bomb_is_refused(archive, tmp_path):
    archive.write_bytes(gzip.compress(bytes(8 << 20)))
    with pytest.raises(InputError, match="over 100x its size"):
        join_fasta([archive], tmp_path / "out")
    assert list(tmp_path.iterdir()) == [archive]
