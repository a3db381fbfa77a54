import errno
import gzip
import os
import shutil
import tarfile

import pytest

from openfold.data.download import tars
from openfold.data.download.unpack import join_fasta, unpack_structures, unpack_tar
from openfold.errors import InputError
from tests.data.download.public_data import link, tar, zip_link, zipped


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "archive"


@pytest.mark.parametrize("case", ["parent", "absolute", "symlink", "hard link", "zip"])
def test_nothing_is_written_outside_the_folder(archive, tmp_path, case):
    member = {
        "absolute": str(tmp_path / "outside"),
        "symlink": link("link", "../outside"),
        "hard link": link("link", "../outside", tarfile.LNKTYPE),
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


def test_a_file_that_the_disk_cannot_hold_is_named_and_its_archive_kept(
    archive, tmp_path, monkeypatch
):
    archive.write_bytes(tar({"large": bytes(100)}))
    almost_full = shutil.disk_usage(tmp_path)._replace(free=99)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: almost_full)
    with pytest.raises(InputError, match=r"no room for the 100 bytes of .*large"):
        unpack_tar([archive], tmp_path / "out")
    assert archive.exists() and not (tmp_path / "out/large").exists()


def test_links_that_stay_inside_are_made_and_move_with_their_folder(archive, tmp_path):
    links = [
        link("db/before_its_file", "data"),
        link("other/upwards", "../db/./data"),
        link("chain", "other/upwards"),
        link("folder", "db"),
        link("through_folder", "folder/../folder/data"),
        link("other/hard", "db/data", tarfile.LNKTYPE),
    ]
    archive.write_bytes(tar(dict.fromkeys(links, b"") | {"db/data": b"rows"}))
    for _ in range(2):  # As after an interruption.
        unpack_tar([archive], tmp_path / "out")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    paths = [moved / header.name for header in links]
    assert [(p / "data" if p.is_dir() else p).read_bytes() for p in paths] == [b"rows"] * 6
    assert [path.is_symlink() for path in paths] == [True] * 5 + [False]


def test_a_file_system_without_symbolic_links_gets_the_content(archive, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "symlink", refuse)
    archive.write_bytes(tar({"data": b"rows", link("alias", "data"): b""}))
    unpack_tar([archive], tmp_path / "out")
    assert not (tmp_path / "out/alias").is_symlink()
    assert (tmp_path / "out/alias").read_bytes() == b"rows"


@pytest.mark.parametrize(
    ("links", "cause"),
    [
        ({"a": "{tmp}/outside"}, "leads out of it"),
        ({"db/a": "../../outside"}, "leads out of it"),
        ({"a": "../out/db/data"}, "leads out of it"),
        ({"db/up": "..", "a": "db/up/../outside"}, "leads out of it"),
        ({"a": "b", "b": "a"}, "in a circle"),
        ({"db/data": "other"}, "takes the place of a file"),
        ({"a": "db", "a/b": "data"}, "under another link"),
        ({"db": "elsewhere"}, "a name that cannot be used"),
    ],
)
def test_a_link_that_leaves_or_hides_something_is_refused(archive, tmp_path, links, cause):
    headers = [link(name, target.format(tmp=tmp_path)) for name, target in links.items()]
    archive.write_bytes(tar({"db/data": b"rows"} | dict.fromkeys(headers, b"")))
    with pytest.raises(InputError, match=cause):
        unpack_tar([archive], tmp_path / "out")
    left = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*"))
    assert left == ["archive", "out", "out/db", "out/db/data"]


def test_the_links_of_a_zip_file_follow_the_same_rule(archive, tmp_path):
    archive.write_bytes(zipped({"x/1abc.cif": b"atoms", zip_link("y/2abc.cif"): "../x/1abc.cif"}))
    unpack_structures([archive], tmp_path / "out")
    assert (tmp_path / "out/2abc.cif").read_bytes() == b"atoms"
    archive.write_bytes(zipped({"1abc.cif": b"atoms", zip_link("3abc.cif"): "../archive"}))
    with pytest.raises(InputError, match="leads out of it"):
        unpack_structures([archive], tmp_path / "out")
    assert not (tmp_path / "out/3abc.cif").exists()


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("abcd", "over 3 members"),
        (["a/" * 2049], "a name of over 4,096 characters"),
        (["a" * (2 << 20)], "a header of over 1,048,576 bytes"),
    ],
    ids=["members", "name", "header"],
)
def test_an_archive_over_a_limit_is_refused(archive, tmp_path, monkeypatch, names, cause):
    monkeypatch.setattr(tars, "MAX_MEMBERS", 3)
    archive.write_bytes(tar(dict.fromkeys(names, b"x")))
    with pytest.raises(InputError, match=cause):
        unpack_tar([archive], tmp_path / "out")
