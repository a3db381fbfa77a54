import gzip

import pytest

from openfold.errors import InputError
from openfold.files import atomic_write, read_bytes, read_text


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file.txt"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), atomic_write(path) as stream:
        stream.write("new")
        raise OSError("full")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it(tmp_path, pack, encoding, line_end):
    path = tmp_path / "any.name"
    path.write_bytes(pack(f"3 Å{line_end}b".encode(encoding)))
    assert read_text(path) == "3 Å\nb"


def test_unreadable_files_are_named(tmp_path):
    path = tmp_path / "bomb.gz"
    with pytest.raises(InputError, match=r"bomb\.gz: No such file"):
        read_text(path)
    path.write_bytes(gzip.compress(bytes(10_000)))
    with pytest.raises(InputError, match=r"bomb\.gz: over the limit"):
        read_bytes(path, max_bytes=1000)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(InputError, match=r"bomb\.gz: damaged or cut short"):
        read_text(path)
