import base64
import random

import pytest

from openfold.data.download.client import Client, NotFoundError
from openfold.data.download.listing import list_bucket
from openfold.data.download.mirrors import PUBLIC_SOURCES, Mirrors
from openfold.data.download.transfer import RemoteFile, fetch
from openfold.errors import InputError
from tests.data.download.server import PAGE_SIZE, md5

CONTENT = random.Random(0).randbytes(300_000)


@pytest.fixture
def file(server, tmp_path):
    server.files["/a"] = CONTENT
    return RemoteFile((f"{server.url}/a",), tmp_path / "a")


def interrupt(server, file):
    server.faults["/a"] = ["cut", 503, 503]
    with pytest.raises(InputError, match=r"/a: gave up after 2 tries: HTTP 503"):
        fetch(Client(retries=1), file)
    assert not file.path.exists()
    assert file.bytes_received() == len(CONTENT) // 2


def test_cut_transfers_resume_through_redirects_and_cost_no_retries(server, file):
    server.redirects = True
    server.faults["/a"] = [503, "cut", "cut", "cut", "cut", 429]
    fetch(Client(retries=1), file)
    assert file.path.read_bytes() == CONTENT
    assert server.sent["/a"] == len(CONTENT) + 4  # Each resumption repeats one byte.
    assert list(file.path.parent.iterdir()) == [file.path]


def test_a_later_run_resumes(server, file):
    interrupt(server, file)
    fetch(Client(), file)
    assert file.path.read_bytes() == CONTENT
    assert server.sent["/a"] == len(CONTENT) + 1


def test_halves_of_two_releases_are_not_joined(server, file):
    interrupt(server, file)
    server.files["/a"] = CONTENT[::-1]
    fetch(Client(), file)
    assert file.path.read_bytes() == CONTENT[::-1]


def test_a_server_without_ranges_starts_again(server, file):
    server.honours_ranges = False
    server.faults["/a"] = ["cut"]
    fetch(Client(), file)
    assert file.path.read_bytes() == CONTENT


def test_a_server_that_always_cuts_at_one_place_is_given_up(server, file):
    server.honours_ranges = False
    server.faults["/a"] = ["cut"] * 50
    with pytest.raises(InputError, match="gave up"):
        fetch(Client(retries=2), file)
    assert len(server.requests) == 4


@pytest.mark.parametrize("source", ["listing", "header"])
def test_a_wrong_checksum_is_fetched_again_and_never_kept(server, file, source):
    if source == "listing":
        file = RemoteFile(file.urls, file.path, len(CONTENT), md5(CONTENT))
    else:
        digest = base64.b64encode(bytes.fromhex(md5(CONTENT))).decode()
        server.headers["/a"]["x-goog-hash"] = f"crc32c=AAAAAA==, md5={digest}"
    server.faults["/a"] = ["corrupt"] * 3
    with pytest.raises(InputError, match="MD5"):
        fetch(Client(retries=1), file)
    assert not file.path.exists()
    fetch(Client(), file)
    assert file.path.read_bytes() == CONTENT


def test_a_file_of_another_size_than_listed_is_refused(file):
    with pytest.raises(InputError, match="300,000 bytes, and 5 were listed"):
        fetch(Client(), RemoteFile(file.urls, file.path, size=5))


def test_a_host_that_does_not_answer_is_not_waited_for_again(server, file):
    client = Client(retries=2)
    server.faults["/a"] = ["drop"] * 4 + [503]
    for tries in (3, 1):
        with pytest.raises(InputError, match=f"gave up after {tries} tries"):
            fetch(client, file)
    fetch(client, file)
    assert file.path.read_bytes() == CONTENT


def test_the_next_mirror_is_tried(server, file):
    server.faults["/down"] = [503] * 9
    urls = (f"{server.url}/absent", f"{server.url}/down")
    with pytest.raises(NotFoundError, match="/absent: HTTP 404"):
        fetch(Client(retries=1), RemoteFile(urls[:1], file.path))
    assert len(server.requests) == 1
    fetch(Client(retries=1), RemoteFile(urls + file.urls, file.path))
    assert file.path.read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("content", "cause"), [(b"\n<!DOCTYPE html><p>Sign in", "a web page"), (b"", "nothing")]
)
def test_a_login_page_or_an_empty_reply_is_not_the_file(server, file, content, cause):
    server.files["/a"] = content
    with pytest.raises(InputError, match=f"got {cause} instead"):
        fetch(Client(), file)
    assert not list(file.path.parent.iterdir())


def test_a_listing_is_followed_over_its_pages(server):
    keys = [f"pdb/{number:02}&x" for number in range(2 * PAGE_SIZE + 1)]
    server.files = {f"/{key}": key.encode() for key in [*keys, "other/file"]}
    server.faults["/"] = ["", 503]
    listed = list_bucket(Client(), (server.url,), "pdb/")
    assert [(f.key, f.size, f.md5) for f in listed] == [(k, 8, md5(k.encode())) for k in keys]


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        ("<html>Blocked</html>", "expected an S3 listing"),
        ("<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>", "cut short"),
        (
            "<ListBucketResult><Contents><Key>pdb/../x</Key><Size>1</Size></Contents>"
            "</ListBucketResult>",
            "invalid entry",
        ),
    ],
)
def test_a_bad_listing_is_explained(server, page, cause):
    server.routes["/"] = lambda _: page.encode()
    with pytest.raises(InputError, match=cause):
        list_bucket(Client(), (server.url,), "pdb/")


def test_a_listing_of_too_many_pages_is_refused(server, monkeypatch):
    monkeypatch.setattr("openfold.data.download.listing._MAX_PAGES", 2)
    server.files = {f"/pdb/{number}": b"" for number in range(2 * PAGE_SIZE)}
    assert len(list_bucket(Client(), (server.url,), "pdb/")) == 2 * PAGE_SIZE
    server.files["/pdb/more"] = b""
    with pytest.raises(InputError, match="the listing of pdb/ has over 2 pages"):
        list_bucket(Client(), (server.url,), "pdb/")


def test_mirrors_replace_one_source_or_all(server):
    url = server.url
    mirrors = Mirrors([f"{url}/all/", f"wwpdb={url}/one", f"wwpdb={url}/two"])
    assert mirrors.urls("wwpdb", "a b") == (f"{url}/one/a%20b", f"{url}/two/a%20b")
    others = set(PUBLIC_SOURCES) - {"wwpdb"}
    assert all(mirrors.bases[name] == (f"{url}/all/{name}",) for name in others)
    with pytest.raises(InputError, match="no source is named 'pdb'"):
        Mirrors([f"pdb={url}"])
    with pytest.raises(InputError, match="not an http"):
        Mirrors(["/data/mirror"])
    assert all(base.startswith("https://") for bases in PUBLIC_SOURCES.values() for base in bases)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "200"},
        {"Retry-After": "Mon, 03 Jan 2022 10:03:20 GMT", "Date": "Mon, 03 Jan 2022 10:00:00 GMT"},
    ],
    ids=["seconds", "date"],
)
def test_retry_after_is_obeyed_and_costs_no_retries(server, file, waits, status, headers):
    server.faults["/a"] = [(status, headers)] * 5
    fetch(Client(retries=1), file)
    assert waits == [200] * 5
    assert file.path.read_bytes() == CONTENT


def test_a_limit_that_outlasts_our_patience_is_not_waited_for_again(server, file, waits):
    client = Client()
    server.faults["/a"] = [429] * 99
    for _ in range(2):
        with pytest.raises(InputError, match="still limits our requests"):
            fetch(client, file)
        assert 3600 - 120 < sum(waits) <= 3600


def test_a_reply_that_is_held_in_memory_has_a_limit(server):
    server.routes["/"] = lambda _: bytes((16 << 20) + 1)
    with pytest.raises(InputError, match="the reply is over 16,777,216 bytes"):
        list_bucket(Client(), (server.url,), "pdb/")
