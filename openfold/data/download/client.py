"""HTTP requests with retries and back-off."""

import json
import logging
import random
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import urllib3

from openfold.errors import InputError

logger = logging.getLogger(__name__)

T = TypeVar("T")

DEFAULT_RETRIES = 6
FIRST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 120.0
_TIMEOUT_SECONDS = (20, 120)  # To connect; between two packets.
_MAX_TEXT_BYTES = 256 << 20


class NotFoundError(InputError):
    """The server says that it has no such file."""


class TransientError(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, reason: str, wait: float = 0.0) -> None:
        super().__init__(reason)
        self.wait = wait


_TRANSIENT = (
    TransientError,
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
    urllib3.exceptions.HTTPError,
)


class Client:
    """Shared by threads; each keeps its own connections. Proxy variables are honoured."""

    def __init__(self, retries: int = DEFAULT_RETRIES) -> None:
        self.retries = retries
        self.stopped = threading.Event()
        self._local = threading.local()
        self._unreachable: set[str] = set()

    def request(self, method: str, url: str, **options: Any) -> requests.Response:
        """One attempt. The body is left unread."""
        if not hasattr(self._local, "session"):
            self._local.session = requests.Session()
            # Sizes and byte ranges must refer to the file itself, not to a compressed transfer.
            self._local.session.headers.update(
                {"User-Agent": "openfold", "Accept-Encoding": "identity"}
            )
        response = self._local.session.request(
            method, url, stream=True, timeout=_TIMEOUT_SECONDS, **options
        )
        self._unreachable.discard(urlsplit(url).netloc)
        status = response.status_code
        if status < 400 or status == 416:  # A refused range is the caller's to handle.
            return response
        response.close()
        reason = f"HTTP {status} {response.reason}"
        if status in (408, 429) or (status >= 500 and status != 501):
            wait = response.headers.get("Retry-After", "")
            raise TransientError(reason, float(wait) if wait.isdecimal() else 0.0)
        raise (NotFoundError if status in (404, 410) else InputError)(f"{url}: {reason}")

    def retrying(
        self, url: str, attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0
    ) -> T:
        """Repeat `attempt` with growing waits. One that gets further than before costs no retry.

        A host that could not be reached gets single tries until it answers again, so that a
        blocked mirror does not cost minutes for every file.
        """
        failures, furthest, host = 0, progress(), urlsplit(url).netloc
        while not self.stopped.is_set():
            try:
                return attempt()
            except _TRANSIENT as error:
                failures = 0 if progress() > furthest else failures + 1
                furthest = max(furthest, progress())
                if failures > self.retries or host in self._unreachable:
                    if isinstance(error, requests.ConnectionError):
                        self._unreachable.add(host)
                    raise InputError(f"{url}: gave up after {failures} tries: {error}") from error
                wait = FIRST_WAIT_SECONDS * 2 ** min(failures, 16) * random.uniform(0.25, 0.5)
                wait = min(max(wait, getattr(error, "wait", 0.0)), _LONGEST_WAIT_SECONDS)
                level = logging.WARNING if failures > 2 else logging.DEBUG
                logger.log(level, "%s: %s; trying again in %.0f s", url, error, wait)
                self.stopped.wait(wait)
            except requests.RequestException as error:
                raise InputError(f"{url}: {error}") from error
        raise InputError(f"{url}: interrupted")

    def read(self, url: str, form: Mapping[str, str] | None = None) -> bytes:
        """A small reply, in memory. With `form`, the request is a POST."""

        def attempt() -> bytes:
            body = bytearray()
            with self.request("POST" if form else "GET", url, data=form) as response:
                for chunk in response.iter_content(1 << 20):
                    body += chunk
                    if len(body) > _MAX_TEXT_BYTES:
                        raise InputError(f"{url}: the reply is over {_MAX_TEXT_BYTES:,} bytes.")
            return bytes(body)

        return self.retrying(url, attempt)

    def json(self, url: str, form: Mapping[str, str] | None = None) -> dict[str, Any]:
        body = self.read(url, form)
        try:
            reply = json.loads(body)
        except ValueError:
            reply = None
        if not isinstance(reply, dict):
            raise InputError(f"{url}: expected a JSON object, and got {body[:80]!r}.")
        return reply


def first_that_works(urls: tuple[str, ...], action: Callable[[str], T]) -> T:
    """Try each mirror in turn. The result is "not found" only if every one of them says so."""
    errors = []
    for url in urls:
        try:
            return action(url)
        except InputError as error:
            errors.append(error)
    absent = all(isinstance(error, NotFoundError) for error in errors)
    raise (NotFoundError if absent else InputError)("; ".join(map(str, errors)))
