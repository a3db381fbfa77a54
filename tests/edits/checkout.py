"""A copy of the package that a test edits as a user would, and runs in a process of its own."""

import json
import os
import shutil
import subprocess
import sys

from tests.support import REPOSITORY
from tests.training.jobs import TIMEOUT

# Importing torch takes most of a small run's time, so one process runs several commands.
_RUNNER = """
import contextlib, io, json, sys
import openfold
from openfold.cli.main import run_command
from openfold.execution import routes
from openfold.settings.legacy import say_once

assert openfold.__file__.startswith(sys.argv[1])
exec(sys.argv[2])
results = []
for name, *arguments in json.loads(sys.argv[3]):
    say_once.cache_clear(), routes._said.clear()
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        results.append([run_command(name, arguments), text.getvalue()])
print(json.dumps(results))
"""


class Checkout:
    def __init__(self, folder):
        self.root, self.edited = folder / "checkout", set()
        ignore = shutil.ignore_patterns("params", "example")
        shutil.copytree(REPOSITORY / "openfold", self.root / "openfold", ignore=ignore)

    def edit(self, path, old, new):
        file = self.root / "openfold" / path
        text = file.read_text()
        assert text.count(old) == 1, f"{path} has {old!r} {text.count(old)} times"
        self.write(path, text.replace(old, new))

    def write(self, path, text):
        (self.root / "openfold" / path).write_text(text)
        self.edited.add(path)

    def start(self, *commands, first=""):
        """`first` is Python to run before the commands."""
        listed = json.dumps([[str(word) for word in command] for command in commands])
        return subprocess.run(
            [sys.executable, "-c", _RUNNER, self.root, first, listed],
            cwd=self.root,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (self.root, REPOSITORY)))},
            capture_output=True,
            text=True,
            timeout=2 * TIMEOUT,
        )

    def run(self, *commands, first="", statuses=None):
        """What each command printed. Unless `statuses` says otherwise, all must succeed."""
        done = self.start(*commands, first=first)
        assert done.returncode == 0, done.stderr
        found, texts = zip(*json.loads(done.stdout.splitlines()[-1]), strict=True)
        assert list(found) == (statuses or [0] * len(commands)), "\n".join(texts)
        return texts
