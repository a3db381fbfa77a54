import multiprocessing
import os
import random
from dataclasses import replace

import pytest

from openfold.data.cache import feature_cache, packs
from openfold.data.cache.feature_cache import cache_key
from openfold.data.cache.packs import DiskPacks, MemoryPacks
from tests.data.sample_files import (
    OTHER,
    SEQUENCE,
    a3m,
    assert_same_chains,
    example_source,
    forbid_parsing,
    hhr,
    load_all,
    make_set,
    mmcif,
    mutants,
    settings,
    write,
)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.pack"))


@pytest.mark.parametrize("multimer", [False, True])
def test_cached_chains_equal_fresh_ones_without_parsing(tmp_path, monkeypatch, multimer):
    source, config = example_source(cache_dir=tmp_path), settings(multimer)
    fresh = load_all(source, config)
    assert len(fresh["2gtl_A"].templates) > 0
    assert fresh["2hhb_A"].msa.deletions.any()
    forbid_parsing(monkeypatch)
    assert_same_chains(load_all(source, config), fresh)


@pytest.mark.parametrize("suffix", ["pack", "index"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-5], lambda data: data[:-7] + b"\xff" * 7, lambda data: data[::-1]],
    ids=["cut", "overwritten", "scrambled"],
)
def test_damaged_entries_are_rebuilt(tmp_path, monkeypatch, suffix, damage):
    source = make_set(tmp_path, {"1abc": {"A": SEQUENCE}}, cache_dir=tmp_path / "cache")
    fresh = load_all(source)
    paths = list(source.cache_dir.rglob(f"*.{suffix}"))
    assert paths
    for path in paths:
        path.write_bytes(damage(path.read_bytes()))
    assert_same_chains(load_all(source), fresh)
    forbid_parsing(monkeypatch)
    assert_same_chains(load_all(source), fresh)


def test_changed_files_and_settings_are_noticed(tmp_path):
    source = make_set(
        tmp_path,
        {"1abc": {"A": SEQUENCE}},
        cache_dir=tmp_path / "cache",
        template_dir=tmp_path / "mmcif",
    )
    part = SEQUENCE[:25]
    write(tmp_path / "alignments/1abc_A/hits.hhr", hhr(SEQUENCE, ("1tpl_A", 0, part, 0, part, 9)))

    def facts(config=None):
        chain = load_all(source, config)["1abc_A"]
        return len(chain.msa), chain.resolution, chain.templates.names

    assert facts() == (3, 2, ())
    assert facts(settings(common__max_msa_rows=2)) == (2, 2, ())
    write(tmp_path / "alignments/1abc_A/hits.a3m", a3m(SEQUENCE, *mutants(SEQUENCE, 4)))
    write(tmp_path / "mmcif/1abc.cif", mmcif({"A": SEQUENCE}, resolution=2.25))
    write(tmp_path / "mmcif/1tpl.cif", mmcif({"A": part}, released="1990-01-01"))
    assert facts() == (5, 2.25, ("1tpl_A",))
    assert facts(settings(filters__min_template_age_days=9000)) == (5, 2.25, ())
    write(tmp_path / "mmcif/1tpl.cif", mmcif({"A": OTHER}, released="1990-01-01"))
    assert facts() == (5, 2.25, ())


def test_copies_of_an_msa_are_stored_once(tmp_path):
    source = make_set(
        tmp_path, {"1abc": dict.fromkeys("ABC", SEQUENCE)}, cache_dir=tmp_path / "cache"
    )
    for path in source.alignment_dir.glob("*/hits.a3m"):
        write(path, a3m(SEQUENCE, *mutants(SEQUENCE, 999)))
    assert len(load_all(source, settings(common__max_msa_rows=1000))["1abc_C"].msa) == 1000
    assert 40_000 < size_of(source.cache_dir) < 2 * 40_000


def test_another_format_version_has_its_own_entries(tmp_path, monkeypatch):
    feature_cache.FeatureCache(tmp_path).put(cache_key("x"), feature_cache.Entry({"a": 1}))
    assert feature_cache.FeatureCache(tmp_path).get(cache_key("x")).facts == {"a": 1}
    monkeypatch.setattr(feature_cache, "FORMAT_VERSION", feature_cache.FORMAT_VERSION + 1)
    assert feature_cache.FeatureCache(tmp_path).get(cache_key("x")) is None


def test_a_cache_that_cannot_be_written_warns_once(tmp_path, caplog):
    source = make_set(tmp_path, {"1abc": {"A": SEQUENCE, "B": OTHER}})
    blocked = replace(source, cache_dir=write(tmp_path / "file", "") / "cache")
    assert_same_chains(load_all(blocked), load_all(source))
    assert caplog.text.count("Cannot add to the feature cache") == 1


def test_nothing_is_written_to_the_data_folders(tmp_path):
    source = make_set(tmp_path / "data", {"1abc": {"A": SEQUENCE}}, cache_dir=tmp_path / "cache")
    before = set((tmp_path / "data").rglob("*"))
    load_all(source)
    assert set((tmp_path / "data").rglob("*")) == before


def test_files_and_bytes_are_bounded(tmp_path):
    disk, memory = DiskPacks(tmp_path, max_bytes=256 * 100), MemoryPacks(1000)
    for number in range(3000):
        disk.put(cache_key(number), bytes(100))
        memory.put(cache_key(number), bytes(100))
    assert len(os.listdir(tmp_path)) <= 512
    assert size_of(tmp_path) <= 2 * 256 * 100
    assert [n for n in range(3000) if memory.get(cache_key(n))] == list(range(2990, 3000))


def _value(number):
    return random.Random(number).randbytes(20_000)


def _one_bucket(number):
    return b"\0" + cache_key(number)[1:]


def _write_values(folder, numbers):
    for number in numbers:
        DiskPacks(folder).put(_one_bucket(number), _value(number))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("has_locks", [True, False])
def test_concurrent_writers(tmp_path, monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr(packs, "_lock", lambda stream: None)
    context = multiprocessing.get_context("fork")
    writers = [
        context.Process(target=_write_values, args=(tmp_path, range(i, 300, 3))) for i in range(3)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    values = [DiskPacks(tmp_path).get(_one_bucket(number)) for number in range(300)]
    assert any(values)
    for number, value in enumerate(values):
        assert value == _value(number) or (value is None and not has_locks)
