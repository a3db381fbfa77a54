import fcntl
import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gemmi
import pytest

from openfold.cli.main import main
from openfold.data.download import archives, plan
from openfold.resources import EXAMPLE_DIR
from tests.data.download.public_data import BUCKET, CAMEO_LIST, link, tar
from tests.data.download.results import names, printed_command
from tests.support import MICRO_OVERRIDES, REPOSITORY

MSA = f"{BUCKET}/pdb/2hhb_A/a3m/uniref90_hits.a3m"
CLUSTERS = "/clusters/clusters-by-entity-40.txt"
UNICLUST = "uniclust30_2018_08/uniclust30_2018_08"
ZIP = f"{BUCKET}/pdb_mmcif.zip"


@pytest.fixture
def chain_list(tmp_path):
    def write(text):
        (tmp_path / "chains.txt").write_text(text)
        return "--chains", tmp_path / "chains.txt"

    return write


def test_everything_arrives_from_an_unreliable_server_and_only_once(server, download, root):
    server.redirects = True
    server.faults.update({MSA: [503, "cut"], ZIP: ["cut", 503, "cut"], f"{BUCKET}/": ["", 503]})
    download()
    assert names(root / "pdb_mmcif/mmcif_files") == ["2gtl.cif", "2hhb.cif", "9dup.cif", "9val.cif"]
    assert (root / "alignments/2hhb_A/uniref90_hits.a3m").read_bytes() == server.files[MSA]
    assert len(list(root.glob("alignments/*/*"))) == 12
    assert names(root / "data_caches") == ["chain_data_cache.json", "mmcif_cache.json"]
    assert names(root / "cameo/fasta_dir") == ["9val_D.fasta"]
    assert names(root / "cameo/alignments/9val_D") == ["pdb70_hits.hhr", "uniref90_hits.a3m"]
    kept = (root / "train_filter.txt").read_text().split()
    assert kept == ["2gtl_A", "2gtl_B", "2gtl_C", "2hhb_A", "2hhb_B", "9dup_A", "9dup_B"]
    assert all(sent <= len(server.files[path]) + 2 for path, sent in server.sent.items())

    server.sent.clear()
    assert "To train:" in download()
    assert not server.sent


def test_a_failed_run_names_the_cause_and_the_next_fetches_only_the_rest(server, download, root):
    server.faults[MSA] = [404]
    server.faults[CLUSTERS] = [503] * 3
    error = download(status=1)
    assert f"{MSA}: HTTP 404" in error
    assert "gave up after 3 tries: HTTP 503" in error
    assert len(list(root.glob("alignments/*/*"))) == 11
    before = set(server.sent)
    server.sent.clear()
    download()
    assert MSA in server.sent
    assert not before & set(server.sent)


@pytest.mark.parametrize("refuses", [False, True])
def test_a_server_that_lists_nothing_is_an_error(server, download, refuses):
    server.files = {path: content for path, content in server.files.items() if "/pdb/" not in path}
    server.faults[f"{BUCKET}/"] = [403] * refuses
    error = download("--parts", "alignments", status=1)
    assert ("HTTP 403" if refuses else "lists no files under pdb/") in error


def test_no_cameo_targets_is_an_error(server, download, root):
    assert "None of the 2 CAMEO" in download(
        "--parts", "cameo", "--cameo_max_seqlen", 139, status=1
    )
    download("--parts", "cameo", "--cameo_max_seqlen", -1)
    assert names(root / "cameo/fasta_dir") == ["9val_D.fasta"]
    server.files[CAMEO_LIST] = b'{"aaData": []}'
    error = download("--parts", "cameo", "--cameo_end_date", "2030-01-01", status=1)
    assert "to_date=2030-01-01 lists no targets" in error


def test_a_dry_run_gives_sizes_and_writes_nothing(server, download, root):
    rows = {line.split()[0]: line.split()[1:] for line in download("--dry-run").splitlines()}
    size = sum(len(content) for path, content in server.files.items() if "data_caches" in path)
    assert rows["caches"][:3] == ["2", f"{size / 1000:.3g}", "kB"]
    assert not root.exists()
    assert set(server.sent) == {CAMEO_LIST}


def test_nothing_starts_without_room_for_the_unpacked_files(server, download, monkeypatch):
    monkeypatch.setattr(plan, "free_bytes", lambda _: 2 * len(server.files[ZIP]))
    assert "MB free, and this needs" in download("--parts", "structures", status=1)
    assert not server.sent
    download("--parts", "structures", "--skip_space_check")
    assert ZIP in server.sent


def test_a_list_fetches_its_chains_and_their_templates_only(server, download, root, chain_list):
    output = download(*chain_list("2GTL_A\r\n9dup\r\n"))
    assert names(root / "alignments") == ["2gtl_A", "9dup_A", "9dup_B"]
    assert (root / "alignments/9dup_A/uniref90_hits.a3m").read_bytes() == server.files[MSA]
    assert names(root / "pdb_mmcif/mmcif_files") == ["2gtl.cif.gz", "2hhb.cif.gz", "9dup.cif.gz"]
    assert ZIP not in server.sent
    assert "--duplicate_chains_path" not in output


@pytest.mark.parametrize(
    ("text", "cause"),
    [("2gtl_a", "no alignments for 2gtl_a"), ("9zzz", "for 9zzz"), ("../x", "not a PDB chain")],
)
def test_a_wrong_chain_is_named(download, chain_list, text, cause):
    assert cause in download(*chain_list(text), status=1)


def test_a_wrong_part_gets_a_hint(download):
    assert "Did you mean 'weights'?" in download("--parts", "wieghts", status=1)


def test_a_flag_for_a_part_that_is_not_fetched_is_refused(download, chain_list):
    assert "needs the part cameo" in download(
        "--parts", "params", "--cameo_period", "1-week", status=1
    )
    assert "neither was chosen" in download("--parts", "params", *chain_list("2hhb"), status=1)


def test_two_runs_do_not_share_a_folder(download, root):
    (root / ".download").mkdir(parents=True)
    with open(root / ".download/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another download is running" in download(status=1)


def test_weights_and_databases_are_unpacked_where_the_printed_flags_point(server, download, root):
    server.files["/alphafold/alphafold_params_2022-12-06.tar"] = tar({"params_1.npz": b"1"}, "w")
    server.files[f"{BUCKET}/openfold_params/finetuning_ptm_2.pt"] = b"2"
    for archive in archives.DATABASES.values():
        for path in archive.paths:
            content = b">1abc_A mol:protein length:3\nMKV\n>1abc_B mol:na length:2\nA0\n"
            if archive.database:
                prefix = Path(archive.database).relative_to(archive.target)
                content = tar({f"{prefix}_cs219.ffindex": b"index"})
            elif path.endswith(".gz"):
                content = gzip.compress(f">{Path(path).name}\nMKV".encode())
            server.files[f"/{archive.source}/{path}"] = content
    parts = ("--parts", "weights", "databases", "reduced_databases", "uniclust30")
    flags = printed_command(download(*parts), "your own sequences:")[3:]
    assert flags[::2] == [f"--{name}_database_path" for name in archives.DATABASES]
    assert all(
        os.path.isfile(path) or os.path.isfile(f"{path}_cs219.ffindex") for path in flags[1::2]
    )
    assert (root / "params/params_1.npz").read_bytes() == b"1"
    assert (root / "openfold_params/finetuning_ptm_2.pt").read_bytes() == b"2"
    joined = ">uniprot_trembl.fasta.gz\nMKV\n>uniprot_sprot.fasta.gz\nMKV\n"
    assert (root / "uniprot/uniprot.fasta").read_text() == joined
    assert (root / "pdb_seqres/pdb_seqres.txt").read_text() == ">1abc_A mol:protein length:3\nMKV\n"
    assert not any(path.stat().st_size for path in (root / ".download").iterdir())
    server.requests.clear()
    download(*parts)
    assert server.requests == [("GET", f"{BUCKET}/")]


def serve_uniclust30(server, links):
    members = {f"{UNICLUST}_{kind}.ffdata": kind.encode() for kind in ("a3m", "hhm")}
    members |= {link(f"{UNICLUST}_{name}", target): b"" for name, target in links.items()}
    archive = archives.DATABASES["uniclust30"]
    server.files[f"/{archive.source}/{archive.paths[0]}"] = tar(members)


def test_uniclust30_is_unpacked_with_its_two_links(server, download, root):
    kinds = ("a3m", "hhm")
    serve_uniclust30(server, {f"{x}_db": f"uniclust30_2018_08_{x}.ffdata" for x in kinds})
    prefix = printed_command(download("--parts", "uniclust30"), "your own sequences:")[-1]
    assert prefix == f"{root}/uniclust30/{UNICLUST}"
    assert [Path(f"{prefix}_{kind}_db").read_text() for kind in kinds] == list(kinds)


def test_a_half_unpacked_database_never_counts_as_whole(server, download, root):
    serve_uniclust30(server, {})
    download("--parts", "uniclust30")
    shutil.rmtree(root / "uniclust30")
    serve_uniclust30(server, {"a3m_db": "../../outside"})
    for _ in range(2):
        assert "leads out of it" in download("--parts", "uniclust30", status=1)
        assert "--uniclust30_database_path" not in download.last.out


@pytest.mark.parametrize(
    ("lost", "left_out"),
    [
        (CLUSTERS, ["--cluster_file"]),
        ("/wwpdb/data/status/obsolete.dat", ["--obsolete_pdbs_file_path"]),
        (f"{BUCKET}/data_caches/mmcif_cache.json", ["--template_release_dates_cache_path"]),
        (
            "/pdb_snapshot/data/structures/divided/mmCIF/va/9val.cif.gz",
            ["--train_filter_path", "--val_data_dir", "--val_alignment_dir"],
        ),
    ],
    ids=["clusters", "obsolete", "cache", "cameo"],
)
def test_a_whole_training_set_gets_its_command_whatever_else_fails(
    server, download, lost, left_out
):
    server.faults[lost] = [403]
    download(status=1)
    first = printed_command(download.last.out, "To train:")
    assert "Everything is in" not in download.last.out
    whole = printed_command(download(), "To train:")
    assert first[:6] == whole[:6]
    assert [word for word in whole if word.startswith("--") and word not in first] == left_out


@pytest.mark.parametrize("lost", [MSA, ZIP], ids=["alignment", "structures"])
def test_a_training_set_with_a_hole_gets_no_command_until_it_is_mended(server, download, lost):
    server.faults[lost] = [403]
    download(status=1)
    assert "To train:" not in download.last.out
    assert "To train:" not in download("--parts", "clusters")
    assert "To train:" in download()


def add_distillation_set(server):
    structure = gemmi.read_structure(str(EXAMPLE_DIR / "mmcif/2hhb.cif"))
    structure[0].remove_chain("B")
    for site in structure[0].all():
        site.atom.b_iso = 90.0
    target = f"{BUCKET}/uniclust30/A0A0"
    server.files[f"{target}/pdb/A0A0_model_5_unrelaxed.pdb"] = structure.make_pdb_string().encode()
    server.files[f"{target}/a3m/uniclust30.a3m"] = server.files[MSA]


@pytest.mark.slow
@pytest.mark.parametrize("by_chain", [False, True])
def test_the_printed_command_trains(server, download, chain_list, tmp_path, monkeypatch, by_chain):
    add_distillation_set(server)
    flags = chain_list("2gtl_A\n9dup_B") if by_chain else ("--parts", "training", "distillation")
    command = printed_command(download(*flags), "To train:")
    settings = MICRO_OVERRIDES | {"data.data_module.data_loaders.num_workers": 0}
    (tmp_path / "small.json").write_text(json.dumps(settings))
    monkeypatch.chdir(tmp_path)
    small = ["--config_preset", "tiny", "--experiment_config_json", "small.json"]
    assert main([*command, *small, "--max_steps", "2", "--precision", "32"]) == 0
    records = list(map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()))
    assert records[-1]["step"] == 2
    assert any("val/lddt_ca" in record for record in records) != by_chain


@pytest.mark.slow
def test_the_shell_script_runs_from_any_folder(server, public_files, tmp_path):
    server.files = public_files
    script = REPOSITORY / "scripts/download_all_data.sh"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        ["bash", script, "my data", "--mirror", server.url, "--parts", "caches"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        check=True,
    )
    assert names(tmp_path / "my data/data_caches") == ["chain_data_cache.json", "mmcif_cache.json"]
