"""Every layout of the same data gives the same chains."""

import gzip
import json
import os
import shutil
from dataclasses import replace

import pytest

from openfold.data.catalog.build import build_catalog
from openfold.data.featurize import featurize
from openfold.data.sources import DataSource
from openfold.errors import InputError
from tests.data.sample_files import (
    OTHER,
    SEQUENCE,
    a3m,
    assert_same_chains,
    load_all,
    make_set,
    mutants,
    open_store,
    pdb,
    settings,
    write,
)

ENTRIES = {"1abc": {"A": SEQUENCE, "B": OTHER}, "2xyz": {"A": SEQUENCE}}


def nested(source):
    for path in list(source.alignment_dir.glob("*/*")):
        os.renames(path, path.parent / "a3m" / path.name)
    return source


def divided_and_gzipped(source):
    for path in list(source.structure_dir.iterdir()):
        write(path.parent / path.name[1:3] / f"{path.name}.gz", gzip.compress(path.read_bytes()))
        path.unlink()
    return source


def upper_case_names(source):
    for path in [*source.structure_dir.iterdir(), *source.alignment_dir.glob("*/*")]:
        path.rename(path.with_name(path.name.upper()))
    return source


def files_for_folders(source):
    for folder in list(source.alignment_dir.iterdir()):
        os.renames(folder / "hits.a3m", f"{folder}.a3m")
    return source


def with_clutter(source):
    for folder in (source.structure_dir, source.alignment_dir, source.alignment_dir / "1abc_A"):
        for name in (".DS_Store", "._hits.a3m", "._1abc.cif"):
            write(folder / name, b"\0\5\26\7")
    for folder in (source.structure_dir, source.alignment_dir):
        write(folder / "README.txt", b"\0\5\26\7")
    return source


def duplicates_file(source):
    shutil.rmtree(source.alignment_dir / "1abc_A")
    text = "1ABC_A 9zzz_A 2xyz_A\n1abc_B\n"
    return replace(source, duplicates_path=write(source.alignment_dir.parent / "same.txt", text))


def pack(source, record):
    folder, data, index = source.alignment_dir.parent / "db", b"", {}
    for path in sorted(source.alignment_dir.glob("*/*")):
        content = gzip.compress(path.read_bytes()) if data else path.read_bytes()
        index[path.parent.name] = record([[path.name, len(data), len(content)]])
        data += content
    write(folder / "all.db", data)
    index_path = write(folder / "all.index", json.dumps(index))
    return replace(source, alignment_dir=folder, alignment_index_path=index_path)


def super_index(source):
    return pack(source, lambda files: {"db": "all.db", "files": files})


def single_index(source):
    return pack(source, lambda files: files)


def index_not_named(source):
    return replace(super_index(source), alignment_index_path=None)


def packed_structures(source):
    data, index = b"", {}
    for path in list(source.structure_dir.iterdir()):
        index[path.stem] = {"db": "s.db", "files": [[path.name, len(data), path.stat().st_size]]}
        data += path.read_bytes()
        path.unlink()
    write(source.structure_dir / "s.db", data)
    return replace(
        source, structure_index_path=write(source.structure_dir / "s.index", json.dumps(index))
    )


@pytest.mark.parametrize(
    "rearrange",
    [
        nested,
        divided_and_gzipped,
        upper_case_names,
        files_for_folders,
        with_clutter,
        duplicates_file,
        super_index,
        single_index,
        index_not_named,
        packed_structures,
    ],
)
def test_layouts_agree(tmp_path, rearrange):
    source = make_set(tmp_path, ENTRIES)
    expected = load_all(source)
    assert [len(chain.msa) for chain in expected.values()] == [3, 3, 3]
    source = rearrange(source)
    assert_same_chains(load_all(source), expected)
    assert build_catalog(source, settings()).drops == {}


@pytest.mark.parametrize("scale", [1, 0.01])
@pytest.mark.parametrize(
    "place",
    ["A0A1/pdb/A0A1.pdb", "A0A1/pdb/A0A1_model_5_unrelaxed.pdb", "A0A1_model_5_unrelaxed.pdb"],
)
def test_distillation_set_as_downloaded(tmp_path, place, scale):
    write(tmp_path / place, pdb({"A": SEQUENCE}, lambda residue: (41 + residue) * scale))
    write(tmp_path / "A0A1/a3m/uniclust30.a3m", a3m(SEQUENCE, *mutants(SEQUENCE, 30)))
    config = settings(train__max_distillation_msa_clusters=7, train__block_delete_msa=False)
    chain = load_all(DataSource("distillation", tmp_path, tmp_path), config)["A0A1"]
    assert chain.is_distillation
    assert chain.structure.mask.any(axis=1).tolist() == [False] * 10 + [True] * 30
    assert chain.resolution == 0
    seen = set()
    for seed in range(60):
        rows = featurize([chain], config, "train", seed, passes=2).arrays["msa_tokens"]
        assert len(rows) <= 7
        seen |= {row.tobytes() for row in rows}
    assert seen == {row.tobytes() for row in chain.msa.tokens} and len(seen) == 31


def test_files_that_are_not_used_are_named_and_change_nothing_else(tmp_path):
    source = make_set(tmp_path, ENTRIES)
    expected = load_all(source)
    write(source.structure_dir / "3xyz.mmtf", b"\0\5")
    write(source.alignment_dir / "1abc_A/README.txt", b"\0\5")
    write(source.alignment_dir / "1abc_A/query.fasta", a3m(expected["1abc_A"].sequence))
    write(source.alignment_dir / "1abc_A/unaligned.fasta", a3m(SEQUENCE, OTHER))
    chains = load_all(source)
    unaligned, readme = chains["1abc_A"].notes
    assert "not used" in unaligned and "unaligned.fasta" in unaligned and "README.txt" in readme
    assert_same_chains(chains | {"1abc_A": replace(chains["1abc_A"], notes=())}, expected)
    assert "not read: 3xyz.mmtf" in build_catalog(source, settings()).summary()


def test_a_database_shorter_than_its_index(tmp_path):
    source = super_index(make_set(tmp_path, ENTRIES))
    os.truncate(source.alignment_dir / "all.db", 100)
    with pytest.raises(
        InputError, match=r"all\.db \(hits\.a3m at byte 0\).*shorter than its index"
    ):
        open_store(source).load(0)
    (source.alignment_dir / "all.db").unlink()
    with pytest.raises(InputError, match=r"all\.index: names the database all\.db"):
        open_store(source)


def test_a_wrong_path_is_named(tmp_path):
    source = make_set(tmp_path, ENTRIES)
    for name in vars(source):
        if name.endswith(("_path", "_dir")) and name != "cache_dir":
            wrong = replace(
                source, **{"template_dir": source.structure_dir, name: tmp_path / "absent"}
            )
            with pytest.raises(InputError, match=r"absent: .*No such file"):
                open_store(wrong)


def test_one_chains_folder_as_the_root_shows_the_expected_tree(tmp_path):
    source = make_set(tmp_path, ENTRIES)
    with pytest.raises(InputError, match=r"(?s)0 chains matched.*Expected:.*1abc_A/uniref90_hits"):
        open_store(replace(source, alignment_dir=source.alignment_dir / "1abc_A"))
