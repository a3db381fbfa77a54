"""Lists, clusters and folders, in the spellings and layouts of other programs."""

from dataclasses import replace

import pytest

from openfold.data.catalog.build import build_catalog
from openfold.data.readers.lists import each_name, read_names
from openfold.errors import InputError
from openfold.inference.evaluation.targets import has_listed_part, is_listed
from tests.data.catalog.test_build import cluster_sizes, names
from tests.data.sample_files import OTHER, SEQUENCE, load_all, make_set, settings, write

ENTRIES = {"1abc": {"A": SEQUENCE, "B": OTHER}, "2abc": {"A": SEQUENCE}}
SPELLINGS = [
    "1ABC.B",
    "1abc:B",
    "1abc-B",
    "1ABCB",
    "pdb_00001abc_B",
    "PDB_00001ABC.B",
    "pdb|1ABC|B",
]
TABLES = [
    "pdb,chain\n1abc,B\n",
    "1abc,B\n",
    "1ABC B 2.1\n",
    "Chain ID;length;PDB ID\nB;34;1ABC\n",
    ',pdb_id,auth_asym_id\n0,"1abc","B"\n',
    "My set\n\npdb\tchain\n1abc.cif\tB\n",
    "pdb\tHchain\tLchain\n1abc\tB\tNA\n",
    "name,pdb,chain\n1abc_B,1abc,B\n",
    "chain,lddt\n1abc_B,0.5\n",
    "PDBchain len method resol\n1ABCB 34 XRAY 2.0\n",
    "id\n1abc_B\n",
]


@pytest.mark.parametrize("text", SPELLINGS + TABLES)
def test_a_list_keeps_just_the_chain_that_it_names(tmp_path, text):
    path = write(tmp_path / "list.txt", text)
    assert names(build_catalog(make_set(tmp_path, ENTRIES, filter_path=path), settings())) == [
        "1abc_B"
    ]
    listed = read_names(path)
    assert [is_listed(name, listed) for name in ("1abc_A", "1abc_B")] == [False, True]
    assert [has_listed_part(entry, listed) for entry in ENTRIES] == [True, False]


@pytest.mark.parametrize("text", ["pdb_00001abc", "mmcif/1ABC.cif.gz", "pdb,chain\n1abc,\n"])
def test_a_list_keeps_a_whole_entry(tmp_path, text):
    source = make_set(tmp_path, ENTRIES, filter_path=write(tmp_path / "list.txt", text))
    catalog = build_catalog(source, settings())
    assert names(catalog) == ["1abc_A", "1abc_B"] and "match nothing" not in catalog.summary()


def test_a_row_that_does_not_fit_its_table_is_named(tmp_path):
    with pytest.raises(InputError, match="line 3: has 3 cells, under 2 column"):
        read_names(write(tmp_path / "list.csv", "pdb,chain\n1abc,A\n2abc,A,B\n"))


@pytest.mark.parametrize("file", ["1abc.cif", "pdb_00001abc.cif"])
@pytest.mark.parametrize("folder", ["1abc_B", "1ABC.B", "1abcB", "pdb_00001abc_B"])
def test_folders_find_their_structures(tmp_path, file, folder):
    source = make_set(tmp_path, ENTRIES, filter_path=write(tmp_path / "list", "1abc_B"))
    (source.structure_dir / "1abc.cif").rename(source.structure_dir / file)
    (source.alignment_dir / "1abc_B").rename(source.alignment_dir / folder)
    source = replace(source, cluster_path=write(tmp_path / "clusters", "1ABC_2 9ZZZ_1\n"))
    assert load_all(source)[folder].sequence == OTHER
    assert cluster_sizes(source) == {folder: 2}


MODELS = " ".join(f"AF_AFP{n:05}F1_1 MA_MABAKCEPC{n:04}" for n in range(150))


@pytest.mark.parametrize(
    "text",
    [
        f"1ABC_1 2ABC_1 9ZZZ_1 AF_AFQ1F1_1\n1ABC_2 {MODELS}\n",
        "1ABC.A 2ABC.A pdb_00009zzz_A\n1abcB\n",
        "1abc_A\t1abc_A\n1abc_B\t1abc_B\n1abc_A\t2abc_A\n1abc_A\t9zzz_A\n",
        "1abc_A,7\n1abc_B,8\n2abc_A,7\n9zzz_A,7\n",
        "pdb,chain,cluster\n1abc,A,c_1\n1abc,B,c_2\n2abc,A,c_1\n9zzz,A,c_1\n",
        ">Cluster 0\n0\t40aa, >1abc_A... *\n1\t40aa, >2abc_A... at 100%\n"
        "2\t9aa, >9zzz_A... at 90%\n>Cluster 1\n0\t34aa, >1abc_B... *\n",
    ],
    ids=["rcsb_with_models", "spellings", "mmseqs", "numbers", "table", "cd_hit"],
)
def test_clusters_count_experimental_chains(tmp_path, text):
    source = make_set(tmp_path, ENTRIES, cluster_path=write(tmp_path / "clusters", text))
    assert cluster_sizes(source) == {"1abc_A": 3, "1abc_B": 1, "2abc_A": 3}


def test_a_computed_model_counts_where_it_trains(tmp_path):
    entries = {"AF_AFP1F1": {"A": SEQUENCE}, "2abc": {"A": SEQUENCE}}
    path = write(tmp_path / "clusters", "2ABC_1 AF_AFP1F1_1 AF_AFP2F1_1\n")
    assert set(cluster_sizes(make_set(tmp_path, entries, cluster_path=path)).values()) == {2}


def test_a_missing_chain_is_told_which_exist(tmp_path):
    source = make_set(tmp_path, ENTRIES)
    (source.alignment_dir / "1abc_B").rename(source.alignment_dir / "1abc_H")
    summary = build_catalog(source, settings()).summary()
    assert "1abc_H: 1abc has the protein chain(s) 'A', 'B'" in summary


def test_a_list_is_refused_at_its_first_fault(tmp_path):
    path = tmp_path / "names.txt"
    path.write_text("1abc_A\n" + "abc " * 1_000_001)
    names = each_name(path)
    assert next(names) == "1abc_A"
    with pytest.raises(InputError, match="line 2: over the limit of 1,000,000 names"):
        next(names)
