"""The validation set, now that CAMEO serves no lists: the bundled one, or the user's."""

import gzip
import json

import pytest

from openfold.data.download.cameo_list import read_target_list
from openfold.data.download.openproteinset import MAX_LIST_BYTES
from openfold.resources import CAMEO_TARGETS, EXAMPLE_DIR
from tests.data.download.public_data import BUCKET, CAMEO_LIST
from tests.data.download.results import names, printed_command
from tests.data.sample_files import SAVED_FORMS, write
from tests.support import shared_path

SNAPSHOT = "/pdb_snapshot/data/structures/divided/mmCIF"


def ids_in(path):
    lines = path.read_text().splitlines()
    return sorted(name for line in lines if not line.startswith("#") for name in line.split()[1:])


def entries_asked_for(server):
    return {path.rpartition("/")[2][:4] for _, path in server.requests if SNAPSHOT in path}


@pytest.fixture
def without_cameo(server, download):
    """Of the bundled targets the servers have 7dck_A, aligned, and 7wgk_A, which is too recent."""
    del server.files[CAMEO_LIST]
    for entry in ("7dck", "7wgk"):
        structure = gzip.compress((EXAMPLE_DIR / "mmcif/2hhb.cif").read_bytes(), 1)
        server.files[f"{SNAPSHOT}/{entry[1:3]}/{entry}.cif.gz"] = structure
    msa = server.files[f"{BUCKET}/pdb/2hhb_A/a3m/uniref90_hits.a3m"]
    server.files[f"{BUCKET}/pdb/7dck_A/a3m/uniref90_hits.a3m"] = msa
    server.files |= {f"/public{path}": content for path, content in server.files.items()}


@pytest.fixture
def own_list(tmp_path):
    return lambda content: ("--cameo_targets", write(tmp_path / "targets.txt", content))


def test_the_bundled_list_is_the_frozen_one():
    assert read_target_list(CAMEO_TARGETS) == ids_in(shared_path("data/cameo_targets.txt"))


@pytest.mark.usefixtures("without_cameo")
def test_the_default_download_does_not_ask_cameo_and_ends_well(server, download, root):
    command = printed_command(download(mirror=False), "To train:")
    assert not [path for _, path in server.requests if "/cameo/" in path]
    assert entries_asked_for(server) == {name[:4] for name in ids_in(CAMEO_TARGETS)}
    assert command[command.index("--val_alignment_dir") + 1] == str(root / "cameo/alignments")
    assert names(root / "cameo/alignments") == ["7dck_A"]
    assert names(root / "cameo/fasta_dir") == ["7dck_A.fasta", "7wgk_A.fasta"]
    assert "1 CAMEO target(s) have no published alignment" in download.last.err
    assert (root / "alignments/7dck_A").is_dir()
    assert "7dck_A" not in (root / "train_filter.txt").read_text()


@pytest.mark.usefixtures("without_cameo")
@pytest.mark.parametrize("reply", [None, b"<html>We have moved</html>"], ids=["404", "page"])
def test_a_mirror_without_lists_gets_the_bundled_weeks_of_the_period(server, download, reply):
    if reply:
        server.files[CAMEO_LIST.replace("3-months", "1-week")] = reply
    download("--parts", "cameo", "--cameo_period", "1-week", "--cameo_end_date", "2021-10-29")
    assert "using the bundled list" in download.last.err
    week = next(x for x in CAMEO_TARGETS.read_text().splitlines() if x.startswith("2021-10-23"))
    assert entries_asked_for(server) == {name[:4] for name in week.split()[1:]}


@pytest.mark.usefixtures("without_cameo")
@pytest.mark.parametrize(
    "flags", [("--cameo_period", "1-year"), ("--cameo_end_date", "2022-01-22")]
)
def test_a_period_that_is_not_bundled_is_not_cut_short_in_silence(server, download, flags):
    assert "--cameo_targets FILE" in download(*flags, mirror=False, status=1)
    assert not entries_asked_for(server)
    assert "--val_data_dir" not in printed_command(download.last.out, "To train:")


def test_a_users_list_validates_and_is_held_out_with_its_twins(server, download, root, own_list):
    command = printed_command(download(*own_list("2HHB_A\n9val\n")), "To train:")
    assert not [path for _, path in server.requests if "/cameo/" in path]
    assert names(root / "cameo/alignments") == ["2hhb_A", "9val_D"]
    kept = (root / "train_filter.txt").read_text().split()
    assert kept == ["2gtl_A", "2gtl_B", "2gtl_C", "2hhb_B", "9dup_B"]
    assert {"--val_data_dir", "--train_filter_path"} <= set(command)


def test_targets_that_are_absent_or_left_from_another_list_are_named(download, own_list):
    download("--parts", "cameo", *own_list("9val_D"))
    download("--parts", "cameo", *own_list("2hhb_A 2hhb_Q 9old_A"))
    assert "has no such protein chain, only A, B" in download.last.err
    assert "left out 9old_A" in download.last.err
    assert "not among these targets, such as 9val_D" in download.last.err


@pytest.mark.parametrize(
    "text",
    [
        "# mine\n7DCK_A\n7nx0_b\n7dck_A\n",
        "2021-10-23 7dck_A\n2021-10-30 7nx0_b\n",
        "7DCK.A\n7nx0:b\npdb_00007dck_A\n",
        "pdb,chain\n7dck,A\n7nx0,b\n",
        '["7dck_A", "7nx0_b"]',
        json.dumps({"aaData": [{"pdbid": x[:4], "pdbid_chain": x[4]} for x in ("7DCKA", "7nx0b")]}),
    ],
    ids=["lines", "weeks", "spellings", "table", "json", "cameo"],
)
def test_a_list_is_read_however_it_was_written_and_saved(tmp_path, text):
    for form, save in SAVED_FORMS.items():
        assert read_target_list(write(tmp_path / "a", save(text))) == ["7dck_A", "7nx0_b"], form


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("9val_D\nlysozyme\n", (), "targets.txt: 'lysozyme' is not a PDB chain"),
        ("2021-10-23\n", (), "targets.txt lists no targets"),
        ('{"aaData": [1]}', (), "needs a pdbid"),
        ("9val_D", ("--cameo_period", "1-week"), "replaces --cameo_period"),
        ("9val_D", ("--parts", "params"), "--cameo_targets needs the part cameo"),
    ],
)
def test_a_wrong_list_is_refused_before_any_request(
    server, download, own_list, content, flags, cause
):
    assert cause in download(*own_list(content), *flags, status=1)
    assert not server.requests


@pytest.mark.parametrize("flag", ["--cameo_targets", "--chains"])
def test_a_list_has_a_limit(download, tmp_path, flag):
    path = write(tmp_path / "list.gz", gzip.compress(b"\n" * (MAX_LIST_BYTES + 1), 1))
    assert "list.gz: over the limit of 16,777,216 bytes" in download(flag, path, status=1)
