import runpy
import shutil
import sys

import pytest

from openfold.cli.data.align import choose_shard
from openfold.cli.main import main
from openfold.data.search import hmmer
from openfold.data.search.inputs import read_chains
from openfold.data.search.pipeline import SearchOptions, align_chains
from openfold.data.store import load_target
from openfold.errors import InputError
from openfold.resources import EXAMPLE_DIR
from tests.data.sample_files import pdb, write
from tests.support import REPOSITORY, micro_config


@pytest.fixture
def out(tmp_path):
    return tmp_path / "alignments"


@pytest.fixture
def searched(monkeypatch):
    """The sequences that jackhmmer is run on."""
    sequences, profile = [], hmmer.sequence_profile
    monkeypatch.setattr(hmmer, "sequence_profile", lambda s: sequences.append(s) or profile(s))
    return sequences


@pytest.fixture
def align(tmp_path, out, database, capsys, monkeypatch):
    monkeypatch.delenv("SLURM_ARRAY_TASK_ID", raising=False)

    def run(source, *flags, status=0, search=("--uniref90_database_path", database)):
        if isinstance(source, list):
            text = "".join(f">{name}\n{sequence}\n" for name, sequence in source)
            source = tmp_path / "input.fasta"
            source.write_text(text)
        returned = main(["align", *map(str, (source, out, "--cpus", 1, *search, *flags))])
        error = capsys.readouterr().err
        assert returned == status, error
        return error

    return run


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("*/*"))


def test_each_sequence_is_searched_once_and_a_rerun_only_adds(
    align, out, haemoglobin, searched, database
):
    (_, alpha), (_, beta) = haemoglobin
    align([("a", alpha), ("twin", alpha)])
    assert searched == [alpha]
    assert (out / "twin/uniref90_hits.a3m").samefile(out / "a/uniref90_hits.a3m")
    align([("a", alpha), ("0", alpha), ("b", beta)])
    assert searched == [alpha, beta]
    align([("b", beta)], "--bfd_database_path", database)
    assert searched == [alpha, beta, beta]
    assert files(out) == [
        "0/uniref90_hits.a3m",
        "a/uniref90_hits.a3m",
        "b/small_bfd_hits.a3m",
        "b/uniref90_hits.a3m",
        "twin/uniref90_hits.a3m",
    ]


def test_an_edited_sequence_does_not_get_the_old_alignments(align, haemoglobin):
    align(haemoglobin[:1])
    error = align([("2hhb_A", haemoglobin[0][1][1:])], status=1)
    assert "is not an alignment of the sequence named 2hhb_A" in error


def test_slurm_array_tasks_share_the_work_without_overlap(align, out, searched, monkeypatch):
    for name, value in {"MIN": 1, "MAX": 2, "COUNT": 2}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    chains = [("a", "MKVL"), ("b", "GSSG"), ("c", "MKVL"), ("d", "WWHH")]
    for task, folders in (("1", "acd"), ("2", "abcd")):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        align(chains)
        assert files(out) == [f"{name}/uniref90_hits.a3m" for name in folders]
    assert searched == ["MKVL", "WWHH", "GSSG"]


def test_shards_come_from_flags_or_from_an_evenly_spaced_array():
    def array(**values):
        return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}

    assert choose_shard(None, None, array(ID=6, MIN=2, MAX=8, STEP=2, COUNT=4)) == (2, 4)
    uneven = array(ID=7, MIN=3, MAX=7, COUNT=2)
    assert choose_shard(None, 10, uneven) == (7, 10)
    assert choose_shard(1, 3, uneven) == (1, 3)
    for arguments in ((None, None, uneven), (3, 3, {}), (0, None, {}), (None, 2, {})):
        with pytest.raises(InputError, match="--num_shards"):
            choose_shard(*arguments)


def test_chains_are_named_as_training_and_prediction_look_for_them(tmp_path):
    shutil.copy(EXAMPLE_DIR / "mmcif/2hhb.cif", tmp_path / "2HHB.CIF")
    shutil.copy(EXAMPLE_DIR / "val_mmcif/2gtl.cif", tmp_path / "2gtl_D.cif")
    (tmp_path / "x.fa").write_text(">sp|P69905|HBA_HUMAN alpha\nmkv\n>pair x\nGS:WW\n")
    (tmp_path / "notes.txt").write_text("not an input")
    chains, failures = read_chains(tmp_path)
    lengths = {name: len(sequence) for name, sequence in chains}
    assert lengths == {
        "2hhb_A": 141,
        "2hhb_B": 146,
        "2gtl_D": 140,
        "sp_P69905_HBA_HUMAN": 3,
        "pair_A": 2,
        "pair_B": 2,
    }
    assert not failures


def test_a_bad_file_is_reported_and_the_others_are_aligned(align, out, tmp_path):
    (tmp_path / "good.fasta").write_text(">good\nMKVL\n")
    (tmp_path / "bad.fasta").write_text(">bad\nMK?L\n")
    assert "bad.fasta, line 2" in align(tmp_path, status=1)
    assert files(out) == ["good/uniref90_hits.a3m"]


@pytest.mark.parametrize(
    ("chains", "search", "cause"),
    [
        ([("a", "MKV")], (), "nothing to search"),
        ([("a", "MKV")], ("--mgnify_database_path", "absent"), "no FASTA file at absent"),
        ([("a", "MKV")], ("--pdb70_database_path", "absent"), "not an HH-suite database"),
        (
            [("a", "MKV")],
            ("--mmseqs_database_path", __file__, "--mmseqs_binary_path", "/absent/mmseqs"),
            "give the program's path with --mmseqs_binary_path",
        ),
        ([("a", "MKV"), ("a", "GSS")], None, "Two different sequences are named a"),
        ([("a", "MK?")], None, "input.fasta, line 2"),
    ],
)
def test_bad_input_is_refused_before_any_work(align, out, chains, search, cause):
    options = {} if search is None else {"search": search}
    assert cause in align(chains, status=1, **options)
    assert not out.exists()


def test_a_name_cannot_leave_the_output_folder(align, out, database):
    align([("../../a", "MKV")])
    assert files(out) == ["a/uniref90_hits.a3m"]
    with pytest.raises(InputError, match="cannot name a folder"):
        align_chains([("../b", "MKV")], out, SearchOptions(uniref90_database_path=database))


def test_the_script_writes_alignments_that_pair_a_complex(out, database, haemoglobin, monkeypatch):
    arguments = [EXAMPLE_DIR / "fasta_multimer", out, "--cpus", 1, "--hmmbuild_binary_path", "x"]
    arguments += ["--uniref90_database_path", database, "--uniprot_database_path", database]
    monkeypatch.setattr(sys, "argv", ["precompute_alignments.py", *map(str, arguments)])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(REPOSITORY / "scripts/precompute_alignments.py"), run_name="__main__")
    config = micro_config(multimer=True, train=False)
    alpha, beta = load_target(haemoglobin, out, None, config)
    assert len(alpha.msa.tokens) > 20
    assert len(set(alpha.pairing_msa.species) & set(beta.pairing_msa.species) - {0}) > 5


def test_a_single_file_is_a_structure_under_any_extension_that_a_folder_takes(tmp_path):
    path = write(tmp_path / "1abc.pdb1", pdb({"A": "MKVLHEG"}))
    assert read_chains(path) == read_chains(tmp_path) == ([("1abc_A", "MKVLHEG")], [])


def test_a_fasta_file_may_hold_more_records_than_any_complex_has_chains(tmp_path):
    chains = [(f"s{number}", "MKVLHEG") for number in range(6000)]
    path = write(tmp_path / "all.fasta", "".join(f">{name}\n{text}\n" for name, text in chains))
    found, failures = read_chains(path)
    assert (sorted(found), failures) == (sorted(chains), [])
