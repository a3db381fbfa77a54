"""The ColabFold client, against a local stand-in for the server."""

import json

import pytest

from openfold.data.search import server as colabfold
from openfold.data.search.pipeline import SearchOptions, align_chains
from openfold.errors import InputError
from tests.data.download.public_data import tar

RESULT = "/result/download/job1"


@pytest.fixture
def align(server, tmp_path, monkeypatch):
    monkeypatch.setattr(colabfold, "POLL_SECONDS", 0.001)
    server.files[RESULT] = tar(
        {
            "uniref.a3m": b">101\nMKV\n>u1\t50\t0.9\nMaKI\n>u2\n-KV\n\0>102\nGSS\n>u3\nGS-\n\0",
            "bfd.mgnify30.metaeuk30.smag30.a3m": b">101\nMKV\n>e1\nMRV\n\0>102\nGSS\n\0",
            "msa.sh": b"not an alignment",
        }
    )

    def run(*statuses, **options):
        replies, submitted = iter(statuses), []

        def reply(form):
            submitted.extend(form.get("q", []))
            return json.dumps({"id": "job1", "status": next(replies)}).encode()

        server.routes = {"/ticket/msa": reply, "/ticket/job1": reply}
        chains = [("a", "MKV"), ("b", "GSS"), ("c", "MKV")]
        align_chains(chains, tmp_path, SearchOptions(msa_server_url=f"{server.url}/", **options))
        return submitted

    return run


def test_a_job_is_submitted_awaited_and_split_by_query(align, server, tmp_path, caplog):
    server.faults.update({"/ticket/job1": [503], RESULT: ["cut"]})
    assert align("RATELIMIT", "PENDING", "RUNNING", "COMPLETE") == [">101\nMKV\n>102\nGSS\n"] * 2
    expected = ">query\nMKV\n>u1 50 0.9\nMaKI\n>u2\n-KV\n>e1\nMRV\n"
    assert (tmp_path / "c/colabfold_hits.a3m").read_text() == expected
    assert (tmp_path / "b/colabfold_hits.a3m").read_text() == ">query\nGSS\n>u3\nGS-\n"
    assert f"Sending 2 sequence(s) to {server.url}" in caplog.text
    assert align() == []


def test_hits_are_capped(align, tmp_path):
    align("COMPLETE", max_hits=1)
    assert ">u2" not in (tmp_path / "a/colabfold_hits.a3m").read_text()


@pytest.mark.parametrize(
    ("status", "result", "cause"),
    [
        ("MAINTENANCE", None, "status MAINTENANCE"),
        ("COMPLETE", b"not an archive", "damaged result"),
        ("COMPLETE", tar({"uniref.a3m": b">101\nMKV\n"}), "answered for 1 of 2"),
    ],
    ids=["down", "damaged", "incomplete"],
)
def test_a_failure_is_explained(align, server, tmp_path, status, result, cause):
    server.files[RESULT] = result
    with pytest.raises(InputError, match=cause):
        align(status)
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("server._MAX_ALIGNMENT_BYTES", "it is over the limit of 10 bytes"),
        ("rows.MAX_ROW_BYTES", "a row is over the limit of 10 bytes"),
    ],
)
def test_an_alignment_over_a_limit_is_refused(align, tmp_path, monkeypatch, limit, cause):
    monkeypatch.setattr(f"openfold.data.search.{limit}", 10)
    with pytest.raises(InputError, match=cause):
        align(*["COMPLETE"] * 3)  # the batch, then each sequence alone
    assert not list(tmp_path.glob("*/*"))
