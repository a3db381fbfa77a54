import json
import math
import random
import shutil
from dataclasses import replace

import pytest

from openfold.data.cache import structures
from openfold.data.catalog import scan
from openfold.data.catalog.build import build_catalog
from openfold.data.catalog.catalog import Drop
from openfold.data.catalog.filters import monotonous_sequences
from openfold.data.catalog.layouts import unpack_names
from openfold.errors import InputError
from tests.data.sample_files import (
    OTHER,
    SAVED_FORMS,
    SEQUENCE,
    a3m,
    make_set,
    mmcif,
    settings,
    write,
)

CHAIN_RECORD = {"seq": SEQUENCE, "resolution": 2.0, "release_date": "2000-01-01"}


def names(catalog):
    return unpack_names(catalog.names)


def cluster_sizes(source):
    catalog = build_catalog(source, settings())
    return dict(zip(names(catalog), catalog.cluster_sizes.tolist(), strict=True))


def test_every_drop_has_its_cause(tmp_path):
    chains = {"A": "X" + SEQUENCE, "B": "A" * 17 + "CDE", "C": "A" * 16 + "CDEF", "D": OTHER}
    others = {f"{n}bad": {"A": OTHER} for n in range(2, 7)}
    source = make_set(tmp_path, {"1abc": chains, **others})
    shutil.rmtree(source.alignment_dir / "1abc_D")
    write(source.alignment_dir / "1abc_Z/hits.a3m", a3m(OTHER))
    (source.structure_dir / "2bad.cif").unlink()
    write(source.structure_dir / "3bad.cif", "data_x\nloop_\n_a.b\n_a.c\n1\n")
    write(source.structure_dir / "4bad.cif", mmcif({"A": OTHER}, resolution=9.1))
    write(source.structure_dir / "5bad.cif", mmcif({"A": OTHER}, resolution="?"))
    (source.structure_dir / "6bad.cif").rename(source.structure_dir / "6bad.core")

    catalog = build_catalog(source, settings())
    assert names(catalog) == ["1abc_A", "1abc_C", "5bad_A"]
    assert catalog.drops == {
        Drop.NO_STRUCTURE: ["2bad_A"],
        Drop.UNREADABLE: ["3bad_A", "6bad_A"],
        Drop.NO_CHAIN: ["1abc_Z"],
        Drop.NO_ALIGNMENT: ["1abc_D"],
        Drop.RESOLUTION: ["4bad_A"],
        Drop.COMPOSITION: ["1abc_B"],
    }
    assert [catalog.sequence(i) for i in range(3)] == [chains["A"], chains["C"], OTHER]
    assert (catalog.entries.tolist(), catalog.entry_starts.tolist()) == ([0, 0, 1], [0, 2, 3])
    assert catalog.resolutions.tolist() == [2, 2, 0]
    for text in ("dropped 1, no structure file: 2bad_A", "3bad.cif, line", "ProteinNet"):
        assert text in catalog.summary()
    validation = build_catalog(replace(source, kind="validation"), settings())
    assert set(names(validation)) - set(names(catalog)) == {"1abc_B", "4bad_A"}


@pytest.mark.parametrize("share", [0.3, 0.8, 1.0])
def test_the_quick_composition_filter_equals_counting(share):
    rng = random.Random(0)
    pools = ["A" * rng.randint(1, 12) + "CD" for _ in range(2000)]
    sequences = ["".join(rng.choices(pool, k=rng.randint(1, 30))) for pool in pools]
    expected = {s for s in sequences if max(map(s.count, s)) > share * len(s)}
    assert monotonous_sequences(sequences, share) == expected


def test_filter_lists(tmp_path):
    both = {"A": SEQUENCE, "a": OTHER}
    entries = {"1abc": both, "2abc": both, "3abc": {"A": OTHER}, "4abc": {"A": OTHER}}
    listed = write(tmp_path / "keep.txt", "1ABC_a\n2abc.cif\n3abc_a\n9zzz_A\n")
    catalog = build_catalog(make_set(tmp_path, entries, filter_path=listed), settings())
    assert names(catalog) == ["1abc_a", "2abc_A", "2abc_a", "3abc_A"]
    assert sorted(catalog.drops.pop(Drop.FILTER)) == ["1abc_A", "4abc_A"]
    assert catalog.drops == {}
    assert "1 listed name(s) match nothing: 9zzz_A" in catalog.summary()


def test_chains_keep_their_case_in_clusters(tmp_path):
    entries = {"1abc": {"A": SEQUENCE, "a": OTHER, "B": OTHER, "b": OTHER, "c": OTHER}}
    clusters = write(
        tmp_path / "c.txt", "1ABC_A 7ABC_A 8ABC_A\n1ABC_a 9ABC_A\n1ABC_B 1ABC_C 5X_A 6X_A\n"
    )
    sizes = cluster_sizes(make_set(tmp_path, entries, cluster_path=clusters))
    assert sizes == {"1abc_A": 3, "1abc_a": 2, "1abc_B": 4, "1abc_b": 1, "1abc_c": 4}


@pytest.mark.parametrize("with_cache", [False, True])
def test_clusters_by_entity(tmp_path, with_cache):
    entries = {"1aya": {"A": SEQUENCE, "B": SEQUENCE, "P": OTHER}, "2abc": {"A": SEQUENCE}}
    source = make_set(
        tmp_path, entries, cluster_path=write(tmp_path / "c.txt", "1AYA_1 2ABC_1 9ZZZ_2\n")
    )
    if with_cache:
        records = {f"{e}_{c}": CHAIN_RECORD for e, chains in entries.items() for c in chains}
        source = replace(source, chain_cache_path=write(tmp_path / "c.json", json.dumps(records)))
    assert cluster_sizes(source) == {"1aya_A": 4, "1aya_B": 4, "1aya_P": 1, "2abc_A": 4}
    assert "75.0% of the chains are in" in build_catalog(source, settings()).summary()


@pytest.mark.parametrize("multimer", [False, True])
@pytest.mark.parametrize(
    "records",
    [
        {"1ABC_A": CHAIN_RECORD | {"cluster_size": 7}, "2abc_A": {"seq": SEQUENCE}},
        {
            "1abc": {"chain_ids": ["A"], "seqs": [SEQUENCE], "resolution": 2, "cluster_sizes": [7]},
            "2abc": {"chain_ids": ["A"], "seqs": [SEQUENCE]},
        },
    ],
    ids=["chain_cache", "mmcif_cache"],
)
def test_either_cache_serves_either_model_and_spares_the_files(
    tmp_path, monkeypatch, records, multimer
):
    cache = write(tmp_path / "cache.json", json.dumps(records))
    source = make_set(
        tmp_path, {f"{n}abc": {"A": SEQUENCE} for n in (1, 2, 3)}, mmcif_cache_path=cache
    )
    opened, read = [], structures.read_structure
    monkeypatch.setattr(
        structures, "read_structure", lambda blob: opened.append(blob.name) or read(blob)
    )
    catalog = build_catalog(source, settings(multimer))
    assert opened == ["3abc.cif"]
    assert (names(catalog), catalog.cluster_sizes.tolist()) == (["1abc_A", "3abc_A"], [7, 1])
    assert catalog.drops == {Drop.NO_RESOLUTION: ["2abc_A"]}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_the_way_a_cache_was_saved_changes_nothing(tmp_path, form):
    records = {
        "1abc_A": CHAIN_RECORD | {"cluster_size": 7},
        "2abc_A": {"seq": "M", "resolution": math.nan},
    }
    cache = write(tmp_path / "c.json", SAVED_FORMS[form](json.dumps(records, indent=1)))
    source = make_set(
        tmp_path, {"1abc": {"A": SEQUENCE}, "2abc": {"A": OTHER}}, chain_cache_path=cache
    )
    assert cluster_sizes(source) == {"1abc_A": 7}


def test_a_cache_that_lacks_a_chain_is_completed(tmp_path):
    cache = write(tmp_path / "c.json", json.dumps({"1abc_A": CHAIN_RECORD | {"cluster_size": 7}}))
    source = make_set(tmp_path, {"1abc": {"A": SEQUENCE, "B": OTHER}}, chain_cache_path=cache)
    assert cluster_sizes(source) == {"1abc_A": 7, "1abc_B": 1}


@pytest.mark.parametrize("field", ["chain_cache_path", "alignment_index_path"])
@pytest.mark.parametrize("text", ["[1]", '{"1abc_A": {"x": 1}}', '{"1abc_A": 3}', '{"1abc_A": '])
def test_a_wrong_json_is_named(tmp_path, field, text):
    source = make_set(
        tmp_path, {"1abc": {"A": SEQUENCE}}, **{field: write(tmp_path / "x.json", text)}
    )
    with pytest.raises(InputError, match=r"x\.json"):
        build_catalog(source, settings())


def test_a_complex_is_filtered_as_a_whole(tmp_path):
    entries = {
        "1abc": {"A": SEQUENCE, "P": "GGGGGG"},
        "2abc": {"A": "G" * 30},
        "3abc": {"A": OTHER},
    }
    source, config = (
        make_set(tmp_path, entries),
        settings(True, filters__min_multimer_distillation_length=46),
    )
    assert names(build_catalog(source, config)) == ["1abc_A", "1abc_P", "3abc_A"]
    drops = build_catalog(replace(source, kind="distillation"), config).drops
    assert drops == {Drop.COMPOSITION: ["2abc_A"], Drop.SHORT_COMPLEX: ["3abc_A"]}


def test_workers_scan_as_one_process_does(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_FILES_PER_WORKER", 1)
    source = make_set(tmp_path, {f"{n}abc": {"A": SEQUENCE[n:]} for n in range(6)})
    assert build_catalog(source, settings(), workers=2).lengths.tolist() == [40, 39, 38, 37, 36, 35]
