"""A set that changes between two jobs, or goes away during one."""

import shutil
from dataclasses import replace

import pytest

from openfold.data.loading.contents import describe_contents
from openfold.data.loading.loaders import ChainSet, train_loader
from openfold.data.sources import DataSource
from openfold.errors import InputError
from openfold.resources import EXAMPLE_DIR, EXAMPLE_MAX_TEMPLATE_DATE
from tests.data.test_loaders import loader_config

FOLDERS = ("mmcif", "alignments", "template_mmcif")


@pytest.fixture
def source(tmp_path):
    folders = (shutil.copytree(EXAMPLE_DIR / name, tmp_path / name) for name in FOLDERS)
    return DataSource("train", *folders, EXAMPLE_MAX_TEMPLATE_DATE)


def described(source):
    return describe_contents(ChainSet(source, loader_config()), with_templates=True)


def test_each_kind_of_change_shows_in_its_part(source, tmp_path):
    before = described(source)

    def changed():
        nonlocal before
        earlier, before = before, described(source)
        return {part for part in before if before[part] != earlier[part]}

    alignment = min((source.alignment_dir / "2hhb_A").glob("*.a3m*"))
    alignment.write_bytes(content := alignment.read_bytes())
    assert changed() == set()
    alignment.write_bytes(content[:-2] + b"W\n")
    assert changed() == {"files"}
    alignment.unlink()
    assert changed() == {"files"}
    min(source.template_dir.iterdir()).unlink()
    assert changed() == {"templates"}
    (tmp_path / "clusters.txt").write_text("2gtl_A 2gtl_B 2hhb_A\n")
    source = replace(source, cluster_path=tmp_path / "clusters.txt")
    assert changed() == {"sampling_weights"}
    (source.alignment_dir / "2gtl_A").rename(source.alignment_dir / "2gtl_E")
    assert "chains" in changed()


@pytest.mark.parametrize(
    ("name", "cause"), [*((name, "No such file") for name in FOLDERS), (FOLDERS[2], "it is empty")]
)
def test_a_folder_that_goes_away_is_an_error_and_no_bad_chain(source, tmp_path, name, cause):
    loader = train_loader(ChainSet(source, loader_config()), None, loader_config(), seed=0)
    shutil.rmtree(tmp_path / name)
    if "empty" in cause:
        (tmp_path / name).mkdir()
    with pytest.raises(InputError, match=f"/{name}, a folder of the train set, .*: {cause}"):
        next(iter(loader))
    assert not loader.failures
