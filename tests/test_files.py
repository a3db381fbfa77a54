import gzip
import tracemalloc

import pytest

from openfold import files
from openfold.errors import InputError
from openfold.files import atomic_write, decode_text, read_bytes, read_json, read_text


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


@pytest.mark.parametrize("text", ["üATOM  1", "Ã\n\u200b3 Å", "\u00a0mKvLa", "蛋白 β", "+/v8", ""])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_never_taken_for_a_likelier_language(text, encoding):
    assert decode_text(text.encode(encoding)) == text


def test_bytes_that_windows_leaves_undefined_are_still_text():
    assert decode_text(b"\x93a\x94") == "“a”"
    assert decode_text(b"a\x81\xe9") == "a\x81é"


def test_large_content_is_measured_before_it_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_KEPT_UNMEASURED_BYTES", 1 << 20)
    path = tmp_path / "large.gz"
    path.write_bytes(gzip.compress(b"0123456789" * (3 << 20), 1))
    tracemalloc.start()
    with pytest.raises(InputError, match="over the limit"):
        read_bytes(path, max_bytes=29 << 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20
    assert read_bytes(path) == b"0123456789" * (3 << 20)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": {"b": 1, "b": 2}}', "the key 'b' is given twice"),
        ("[" + "9" * 5000 + "]", "a number is over the limit of 4,300 digits"),
        ("[" * 100_000, "JSON nested too deeply"),
    ],
    ids=["repeat", "long_number", "nested"],
)
def test_json_that_cannot_be_meant(tmp_path, text, message):
    (tmp_path / "file.json").write_text(text)
    with pytest.raises(InputError, match=rf"file\.json: {message}"):
        read_json(tmp_path / "file.json", unique_keys=True)
