"""The data benchmark's generated inputs are read as what they stand for."""

import pytest

from openfold.benchmarks.data import inputs
from openfold.config import model_config
from openfold.data.loading.loaders import ChainSet
from openfold.data.records import decode_tokens
from openfold.data.sources import DataSource

QUERY = inputs.random_query(40)


@pytest.fixture
def small(tmp_path):
    root = tmp_path / "small"
    folder = inputs.write_entry(root, QUERY)
    inputs.write_a3m(folder / "bfd_hits.a3m", QUERY, 30, at_least_bytes=5000)
    inputs.write_stockholm(folder / "mgnify_hits.sto", QUERY, 21)
    inputs.write_templates(root / "templates", folder / "pdb70_hits.hhr", QUERY, 3)
    return root


def test_a_large_set_leads_to_a_whole_chain_under_every_name(small, tmp_path):
    root = tmp_path / "large"
    inputs.write_large_set(root, small, QUERY, chains=18)
    source = DataSource(
        "train",
        root / "mmcif",
        root / "alignments",
        small / "templates",
        alignment_index_path=root / "alignments.index",
        chain_cache_path=root / "chain_data_cache.json",
    )
    chains = ChainSet(source, model_config("initial_training"))
    assert (len(chains), chains.catalog.num_entries, chains.catalog.drops) == (18, 6, {})
    for item in (0, 17):
        (chain,) = chains.load(item)
        assert chain.sequence == decode_tokens(QUERY)
        assert (len(chain.msa), len(chain.templates), chain.notes) == (50, 3, ())
        assert chain.msa.deletions.any()
        assert chain.structure.mask[:, :3].all()
