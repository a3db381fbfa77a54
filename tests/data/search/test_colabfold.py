"""`openfold align` and a ColabFold server: its limits, its alphabet and its pairing."""

import shutil

import pytest

from openfold import __version__
from openfold.cli.main import main
from openfold.data.multimer.alignment import build_alignment
from openfold.data.records import decode_tokens
from openfold.data.search import pairing, pipeline
from openfold.data.search import server as client
from openfold.data.sources import DataSource
from openfold.data.store import load_target
from openfold.errors import InputError
from openfold.inference.predictor import Predictor
from openfold.resources import EXAMPLE_DIR
from tests.data.download.public_data import tar
from tests.data.sample_files import mmcif, open_store, write
from tests.data.search.colabfold import ColabFold
from tests.inference.predicting import predict, write_weights
from tests.support import micro_config

ONE, TWO, THREE = "MKVLHEGSIPRQ", "FYPSDIWEL", "HHMPLNRSFQ"


@pytest.fixture
def colabfold(server, monkeypatch):
    monkeypatch.setattr(client, "POLL_SECONDS", 0.001)
    return ColabFold(server)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "alignments"


@pytest.fixture
def align(colabfold, tmp_path, out, capsys, monkeypatch):
    """Each keyword is a FASTA file of one record."""
    monkeypatch.delenv("SLURM_ARRAY_TASK_ID", raising=False)
    (tmp_path / "in").mkdir()

    def run(*flags, status=0, **records):
        for name, sequence in records.items():
            (tmp_path / f"in/{name}.fasta").write_text(f">{name}\n{sequence}\n")
        arguments = (tmp_path / "in", out, "--msa_server_url", colabfold.url, *flags)
        returned = main(["align", *map(str, arguments)])
        error = capsys.readouterr().err
        assert returned == status, error
        return error

    return run


def rows_of_complex(out, name, chains):
    config = micro_config(multimer=True, train=False)
    return sampled_rows(load_target(chains, out, None, config, name), config)


def sampled_rows(chains, config):
    """The MSA that the multimer model samples from."""
    alignment = build_alignment(chains, config)
    return ["".join("ARNDCQEGHILKMFPSTWYVX-"[token] for token in row) for row in alignment.tokens]


def test_every_request_names_us(align, server):
    align(a=f"{ONE}:{TWO}")
    assert server.agents == {f"openfold/{__version__}"}


@pytest.mark.parametrize("path", ["/ticket/msa", "/ticket/job1", "/result/download/job1"])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_asks(
    align, colabfold, server, waits, out, path
):
    server.faults[path] = [(429, {"Retry-After": "300"})] * 20
    assert "limits our requests (HTTP 429" in align(a=ONE)
    assert waits == [300] * 20
    assert colabfold.jobs == [("msa", [ONE])]
    assert (out / "a/colabfold_hits.a3m").read_text().endswith(f"\nW{ONE[1:]}\n")


def test_a_rate_limit_that_names_no_time_is_waited_out_too(align, colabfold, server, waits):
    server.faults["/ticket/msa"] = [429] * 30
    align(a=ONE)
    assert waits[0] < 5 and waits[-20:] == [120] * 20
    assert colabfold.jobs == [("msa", [ONE])]


def test_a_rate_limit_that_never_lifts_ends_after_six_hours(align, server, waits):
    server.faults["/ticket/msa"] = [(429, {"Retry-After": "3600"})] * 9
    assert "still limits our requests" in align(a=ONE, status=1)
    assert sum(waits) == 6 * 3600


def test_rare_letters_are_sent_as_common_ones_and_kept_in_our_files(align, colabfold, out):
    sequences = {f"with{letter}": f"{ONE}{letter}L" for letter in "UOBZJX"}
    align(**sequences)
    assert colabfold.jobs == [("msa", [f"{ONE}{letter}L" for letter in "XKC"])]
    for name, sequence in sequences.items():
        assert (out / name / "colabfold_hits.a3m").read_text().startswith(f">query\n{sequence}\n")
        (chain,) = load_target([(name, sequence)], out, None, micro_config(train=False))
        assert decode_tokens(chain.msa.tokens[1]).startswith(f"W{ONE[1:]}")
        assert not chain.notes
    align(**sequences)
    assert len(colabfold.jobs) == 1


def test_a_sequence_that_the_server_fails_on_fails_alone(align, colabfold, out):
    colabfold.failing = {TWO}
    assert "colabfold_hits.a3m of b: The MSA server" in align(a=ONE, b=TWO, c=THREE, status=1)
    assert sorted(path.parent.name for path in out.glob("*/*")) == ["a", "c"]
    colabfold.failing, colabfold.jobs = set(), []
    align()
    assert colabfold.jobs == [("msa", [TWO])]


def test_a_server_that_fails_every_job_stops_the_run(align, colabfold, monkeypatch):
    monkeypatch.setattr(pipeline, "QUERIES_PER_PASS", 2)
    colabfold.failing = {ONE, TWO, THREE}
    assert "the run stops here" in align(a=ONE, b=TWO, c=THREE, status=1)
    assert all(THREE not in sequences for _, sequences in colabfold.jobs)


def test_a_lost_ticket_is_submitted_again(align, colabfold, server):
    server.faults["/ticket/job1"] = [404]
    align(a=ONE)
    assert colabfold.jobs == [("msa", [ONE])] * 2


@pytest.mark.parametrize("row", ["MKV", f"{ONE}A", f"?{ONE[1:]}"])
def test_a_row_that_does_not_fit_is_not_stored(align, server, out, row):
    result = tar({"uniref.a3m": f">101\n{ONE}\n>odd\n{row}\n".encode()})
    server.routes["/result/download/job1"] = lambda _: result
    assert "the row 'odd' does not fit its query" in align(a=ONE, status=1)
    assert not out.exists()


def test_the_servers_pairs_reach_the_model(align, colabfold, out):
    colabfold.absent = {THREE}
    sequences = [ONE, TWO, ONE, THREE]
    align(x=":".join(sequences))
    assert colabfold.jobs == [("msa", [ONE, TWO, THREE]), ("pair", [ONE, TWO, THREE])]
    rows = rows_of_complex(
        out, "x", list(zip(["x_A", "x_B", "x_C", "x_D"], sequences, strict=True))
    )
    pairs = ["".join(sequence[:-1] + letter for sequence in sequences) for letter in "ADE"]
    pairs[2] = pairs[2][: -len(THREE)] + "-" * len(THREE)
    assert rows[:4] == ["".join(sequences), *pairs]
    assert f"W{TWO[1:]}" in [row.strip("-") for row in rows[4:]]
    align()
    assert len(colabfold.jobs) == 2


def test_rare_letters_are_paired_too(align, out):
    align(x=f"MUB{ONE}:OZJ{TWO}")
    rows = rows_of_complex(out, "x", [("x_A", f"MUB{ONE}"), ("x_B", f"OZJ{TWO}")])
    assert rows[1] == f"MCX{ONE[:-1]}AKXX{TWO[:-1]}A"


def test_a_chain_of_two_complexes_is_paired_for_each(align, colabfold, tmp_path, out):
    colabfold.absent = {THREE}
    for name, partner in (("b", TWO), ("c", THREE)):
        (tmp_path / f"in/{name}.fasta").write_text(f">a\n{ONE}\n>{name}\n{partner}\n")
    align()
    assert f"{ONE[:-1]}E{TWO[:-1]}E" in rows_of_complex(out, "a-b", [("a", ONE), ("b", TWO)])
    rows = rows_of_complex(out, "a-c", [("a", ONE), ("c", THREE)])
    paired = [f"{ONE[:-1]}{letter}{THREE[:-1]}{letter}" for letter in "AD"]
    assert [row for row in rows[1:] if "-" not in row] == paired


def test_a_structures_pairs_are_in_the_folders_that_training_reads(
    align, tmp_path, out, haemoglobin
):
    shutil.copy(EXAMPLE_DIR / "mmcif/2hhb.cif", tmp_path / "in")
    align()
    assert sorted(path.name for path in out.iterdir()) == ["2hhb_A", "2hhb_B"]
    pairs = ["".join(sequence[:-1] + letter for _, sequence in haemoglobin) for letter in "ADE"]
    assert rows_of_complex(out, None, haemoglobin)[1:4] == pairs
    config = micro_config(multimer=True)
    store = open_store(DataSource("train", tmp_path / "in", out, cache_dir=tmp_path / "c"), config)
    for _ in ("from the files", "from the cache"):
        assert sampled_rows(store.load_entry(0), config)[1:4] == pairs


def test_shards_pair_each_complex_once(align, colabfold):
    for index in (0, 1):
        align("--num_shards", 2, "--shard_index", index, x=f"{ONE}:{TWO}", y=f"{ONE}:{THREE}")
    assert [job for kind, job in colabfold.jobs if kind == "pair"] == [[ONE, TWO], [ONE, THREE]]


@pytest.mark.parametrize("case", ["copies", "flag", "uniprot", "too many"])
def test_no_pairing_is_asked_for(align, colabfold, database, monkeypatch, case):
    flags = {"flag": ["--skip_pairing"], "uniprot": ["--uniprot_database_path", database]}
    if case == "too many":
        monkeypatch.setattr(pairing, "MAX_PAIRED_SEQUENCES", 1)
    error = align(*flags.get(case, []), x=f"{ONE}:{ONE if case == 'copies' else TWO}")
    assert [kind for kind, _ in colabfold.jobs] == ["msa"]
    assert ("x is not paired: it has 2 different" in error) == (case == "too many")


@pytest.mark.parametrize("fault", [400, 404])
def test_a_server_that_does_not_pair_is_named_with_the_way_out(align, server, out, fault):
    server.faults["/ticket/pair"] = [fault]
    assert "--skip_pairing" in align(x=f"{ONE}:{TWO}", status=1)
    assert sorted(path.parent.name for path in out.glob("*/*")) == ["x_A", "x_B"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--cpus", 10**6), "--cpus is 1000000, beyond the limit"),
        (("--max_hits", 10**7 + 1), "--max_hits is over the limit of 10,000,000"),
        (("--msa_server_url", "no address"), "is not an http:// or https:// URL"),
    ],
)
def test_a_flag_out_of_range_is_refused_before_any_request(align, server, flags, cause):
    assert cause in align(*flags, a=ONE, status=1)
    assert not server.requests


def test_a_sequence_over_the_limit_is_not_sent(server, out):
    options = pipeline.SearchOptions(msa_server_url=server.url)
    with pytest.raises(InputError, match="a has 50,001 residues; a search takes up to 50,000"):
        pipeline.align_chains([("a", "M" * 50_001)], out, options)
    assert not server.requests


@pytest.mark.slow
@pytest.mark.parametrize("multimer", [True, False])
def test_predict_asks_for_the_pairs_that_its_weights_can_use(
    colabfold, tmp_path, monkeypatch, multimer
):
    seen, original = [], Predictor.predict_with_outputs

    def spy(self, chains, seed):
        seen.extend(sampled_rows(chains, self.config))
        return original(self, chains, seed)

    monkeypatch.setattr(Predictor, "predict_with_outputs", spy)
    (tmp_path / "x.fasta").write_text(f">x\n{ONE}:{TWO}\n")
    weights = write_weights(tmp_path / "small.safetensors", multimer)
    flags = ("--msa_server_url", colabfold.url, "--num_recycles", 0)
    assert predict(tmp_path / "x.fasta", weights, tmp_path / "out", *flags) == 0
    assert [kind for kind, _ in colabfold.jobs] == ["msa", "pair"][: 1 + multimer]
    assert (seen[1:4] == [f"{ONE[:-1]}{x}{TWO[:-1]}{x}" for x in "ADE"]) == multimer


def test_rows_that_were_paired_with_other_partners_are_not_paired_again(align, tmp_path, out):
    write(tmp_path / "in/1aaa.cif", mmcif({"A": ONE, "B": TWO}))
    write(tmp_path / "in/2bbb.cif", mmcif({"A": THREE, "B": TWO}))
    align()
    rows = rows_of_complex(out, None, [("1aaa_A", ONE), ("2bbb_A", THREE)])
    assert [row for row in rows if "-" not in row] == [ONE + THREE]
