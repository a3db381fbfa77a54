"""Whatever a list, a reply or an archive holds, the end is a sound result or an `InputError`.

OPENFOLD_FUZZ_INPUTS is the number of inputs for each parser.
"""

import gzip
import json
import os
import random
import re
import shutil
import tarfile
import zipfile
from types import SimpleNamespace

import pytest

from openfold.data.download.cameo_list import read_target_list
from openfold.data.download.client import _retry_after
from openfold.data.download.listing import list_bucket
from openfold.data.download.openproteinset import read_chain_list
from openfold.data.download.unpack import keep_proteins, unpack_structures, unpack_tar
from openfold.data.search.database import protein_blocks
from openfold.data.search.rows import read_a3m
from openfold.data.search.server import _collect
from openfold.errors import InputError
from tests.data.download.public_data import link, tar, zip_link, zipped
from tests.data.sample_files import write

INPUTS = int(os.environ.get("OPENFOLD_FUZZ_INPUTS", 300))
PIECES = [
    *(bytes([x]) for x in b'\0\n\r\t >#-_.,:/"[]{}<&aA9\xff'),
    *(b"", b"..", b"\x1f\x8b", b"\xff\xfe", "²".encode(), b"null", b"9" * 5000, b"[" * 2000),
]
LISTS = [
    b"# mine\n2021-10-23 7dck_A 7F17\n",
    b"7dck_A,7f17_B\n1abc\n",
    b"pdb,chain\n7dck,A\n",
    b'["7dck_A", "7f17"]',
    json.dumps({"aaData": [{"pdbid": "7dck", "pdbid_chain": "A"}]}).encode(),
]
LISTING = (
    b'<?xml version="1.0" encoding="UTF-8"?><ListBucketResult><IsTruncated>false</IsTruncated>'
    b"<Contents><Key>pdb/1abc_A/a3m/uniref90_hits.a3m</Key><Size>12</Size></Contents>"
    b"</ListBucketResult>"
)
SEQRES = b">1abc_A mol:protein length:3\nMKV\n>1abc_B mol:na length:2\nAC\n"
QUERIES = {"101": "MKV", "102": "GSSW"}
RESULT = b">101\nMKV\n>u1\t50\t0.9\nMaKI\n>u2\n-KV\n\0>102\nGSSW\n>u3\nGS--\n\0"
DATE = b"Mon, 03 Jan 2022 10:03:20 +0100"


def spoiled(content, draw):
    for _ in range(draw.randrange(4)):
        at = draw.randint(0, len(content))
        piece = draw.choice(PIECES)
        content = content[:at] + piece + content[at + draw.choice([0, len(piece), 1, 8]) :]
    return content


def saved(folder, content, draw):
    """Sometimes gzipped, with the damage inside or outside."""
    content = spoiled(content, draw)
    if draw.random() < 0.2:
        content = spoiled(gzip.compress(content, 1, mtime=0), draw)
    return write(folder / "input", content)


def some_path(draw):
    return "/".join(draw.choices(["a", "b", "c.cif", "d.cif", "..", "."], k=draw.randint(1, 3)))


def lists(folder, draw):
    read = draw.choice([read_target_list, read_chain_list])
    names = read(saved(folder, draw.choice(LISTS), draw))
    assert names and all(re.fullmatch(r"\d[a-z0-9]{3}(_[A-Za-z0-9]+)?", name) for name in names)


def listing(folder, draw):
    page = spoiled(LISTING, draw)
    for file in list_bucket(SimpleNamespace(read=lambda _: page), ("bucket",), "pdb/"):
        assert file.key.startswith("pdb/") and ".." not in file.parts and file.size >= 0


def retry_after(folder, draw):
    values = (spoiled(text, draw).decode("latin-1") for text in (draw.choice([b"30", DATE]), DATE))
    assert _retry_after(dict(zip(("Retry-After", "Date"), values, strict=True))) >= 0


def unpacked(folder, draw, unpack, content):
    archive = write(folder / "input", spoiled(content, draw) if draw.random() < 0.5 else content)
    out = folder / "deep/out"
    try:
        unpack([archive], out)
    finally:
        for path in (folder / "deep").rglob("*"):
            assert path.resolve().is_relative_to(out.resolve())
        assert {path.name for path in folder.iterdir()} <= {"input", "deep"}
        shutil.rmtree(folder / "deep", ignore_errors=True)


def tar_file(folder, draw):
    members = {"c.cif": b"atoms"}
    for _ in range(draw.randint(0, 3)):
        kind = draw.choice([tarfile.SYMTYPE] * 3 + [tarfile.LNKTYPE, tarfile.REGTYPE])
        name = some_path(draw) + "é" * (draw.random() < 0.1)  # That takes an extended header.
        members[link(name, some_path(draw), kind)] = b""
    unpacked(folder, draw, unpack_tar, tar(members, "w").rstrip(b"\0") + bytes(1536))


def zip_file(folder, draw):
    members = {zip_link(some_path(draw)): draw.choice([some_path(draw), "a/a/a/c.cif"])}
    content = zipped(members | {zipfile.ZipInfo("a/a/a/c.cif"): b"atoms"})
    unpacked(folder, draw, unpack_structures, content)


def seqres(folder, draw):
    keep_proteins([saved(folder, SEQRES, draw)], folder / "proteins")
    assert (folder / "proteins").read_bytes().startswith(b">")


def database(folder, draw):
    assert sum(map(len, protein_blocks(saved(folder, SEQRES, draw))))


def server_result(folder, draw):
    hits, path = {}, saved(folder, RESULT, draw)
    _collect(path, QUERIES, 2, hits)
    for query, rows in hits.items():
        assert all(len(re.sub("[a-z]", "", row.aligned)) == len(query) for row in rows)
    assert sum(map(len, hits.values())) <= len(list(read_a3m(path)))


@pytest.mark.parametrize(
    "parse", [lists, listing, retry_after, tar_file, zip_file, seqres, database, server_result]
)
def test_any_input_gives_a_result_or_an_input_error(tmp_path, parse):
    refused = 0
    for seed in range(INPUTS):
        try:
            parse(tmp_path, random.Random(seed))
        except InputError:
            refused += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert refused < INPUTS
    assert refused or parse is retry_after
