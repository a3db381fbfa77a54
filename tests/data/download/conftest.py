import threading
from types import SimpleNamespace

import pytest

from openfold.cli.main import main
from openfold.data.download import client
from openfold.data.download.mirrors import PUBLIC_SOURCES
from tests.data.download.public_data import training_files
from tests.data.download.server import Server


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server() as running:
        yield running


@pytest.fixture
def waits(server, monkeypatch):
    """The seconds that clients would wait between tries, which are recorded and not slept."""
    seconds = []

    class Event(threading.Event):
        def wait(self, timeout=None):
            seconds.append(timeout)

    monkeypatch.setattr(client, "FIRST_WAIT_SECONDS", 1.0)
    monkeypatch.setattr(client, "threading", SimpleNamespace(Event=Event, local=threading.local))
    return seconds


@pytest.fixture(scope="session")
def public_files():
    return training_files()


@pytest.fixture
def root(tmp_path):
    return tmp_path / "my data"


@pytest.fixture
def download(server, public_files, root, capsys, monkeypatch):
    """Runs the command with every source pointed at the local server. `last` is its output."""
    server.files = dict(public_files)
    for name in PUBLIC_SOURCES:  # Not even the default addresses may lead off this machine.
        monkeypatch.setitem(PUBLIC_SOURCES, name, (f"{server.url}/public/{name}",))

    def run(*flags, status=0, mirror=True):
        mirrors = ["--mirror", server.url] if mirror else []
        returned = main(["download", str(root), *mirrors, "--retries", "2", *map(str, flags)])
        output = run.last = capsys.readouterr()
        assert returned == status, output.err
        return output.err if status else output.out

    return run
