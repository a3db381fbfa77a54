"""HTTP requests with retries and back-off."""

import json
import logging
import math
import random
import re
import threading
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import urllib3

from openfold import __version__
from openfold.errors import InputError

logger = logging.getLogger(__name__)

T = TypeVar("T")

USER_AGENT = f"openfold/{__version__}"
DEFAULT_RETRIES = 6
DEFAULT_PATIENCE_SECONDS = 3600
FIRST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 120.0
_TIMEOUT_SECONDS = (20, 120)  # To connect; between two packets.
_SECONDS_BETWEEN_NOTICES = 60
_MAX_TEXT_BYTES = 16 << 20  # A page of a listing is a third of a megabyte.


class NotFoundError(InputError):
    """The server says that it has no such file."""


class RefusedError(InputError):
    """The server objects to what it was sent."""


class TransientError(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, reason: str, wait: float = 0.0) -> None:
        super().__init__(reason)
        self.wait = wait


class RateLimitError(TransientError):
    """The server asks us to come back later: in `wait` seconds, if it says when."""


_ERRORS = dict.fromkeys((404, 410), NotFoundError) | dict.fromkeys((400, 413, 422), RefusedError)
_TRANSIENT = (
    TransientError,
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
    urllib3.exceptions.HTTPError,
)


class Client:
    """Shared by threads; each keeps its own connections. Proxy variables are honoured.

    `patience` is how many seconds one request may spend waiting out a rate limit.
    """

    def __init__(
        self, retries: int = DEFAULT_RETRIES, patience: float = DEFAULT_PATIENCE_SECONDS
    ) -> None:
        self.retries, self.patience = retries, patience
        self.stopped = threading.Event()
        self._local = threading.local()
        self._unreachable: set[str] = set()
        self._waited_out: set[str] = set()
        self._last_notice = -math.inf

    def request(self, method: str, url: str, **options: Any) -> requests.Response:
        """One attempt. The body is left unread."""
        if not hasattr(self._local, "session"):
            self._local.session = requests.Session()
            # Sizes and byte ranges must refer to the file itself, not to a compressed transfer.
            self._local.session.headers.update(
                {"User-Agent": USER_AGENT, "Accept-Encoding": "identity"}
            )
        try:
            response = self._local.session.request(
                method, url, stream=True, timeout=_TIMEOUT_SECONDS, **options
            )
        except ValueError as error:  # The address, or one that it redirects to, is malformed.
            raise InputError(f"{url}: {error}") from error
        self._unreachable.discard(urlsplit(url).netloc)
        status = response.status_code
        if status < 400 or status == 416:  # A refused range is the caller's to handle.
            return response
        response.close()
        reason, wait = f"HTTP {status} {response.reason}", _retry_after(response.headers)
        if status == 429 or (status == 503 and wait):
            raise RateLimitError(reason, wait)
        if status == 408 or (status >= 500 and status != 501):
            raise TransientError(reason, wait)
        raise _ERRORS.get(status, InputError)(f"{url}: {reason}")

    def retrying(
        self, url: str, attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0
    ) -> T:
        """Repeat `attempt` with growing waits. A rate limit costs no retry, nor does progress.

        A host that could not be reached, or whose limit never lifted, gets single tries until it
        answers again, so that a blocked mirror does not cost minutes for every file.
        """
        failures, furthest, host = 0, progress(), urlsplit(url).netloc
        limits, waited = 0, 0.0
        while not self.stopped.is_set():
            try:
                result = attempt()
            except RateLimitError as error:
                limits += 1
                waited += self._wait_out(url, error, limits, waited)
            except _TRANSIENT as error:
                failures = 0 if progress() > furthest else failures + 1
                furthest = max(furthest, progress())
                if failures > self.retries or host in self._unreachable:
                    if isinstance(error, requests.ConnectionError):
                        self._unreachable.add(host)
                    raise InputError(f"{url}: gave up after {failures} tries: {error}") from error
                asked = min(getattr(error, "wait", 0.0), _LONGEST_WAIT_SECONDS)
                wait = max(_back_off(failures), asked)
                level = logging.WARNING if failures > 2 else logging.DEBUG
                logger.log(level, "%s: %s; trying again in %.0f s", url, error, wait)
                self.stopped.wait(wait)
            except requests.RequestException as error:
                raise InputError(f"{url}: {error}") from error
            else:
                self._waited_out.discard(host)
                return result
        raise InputError(f"{url}: interrupted")

    def _wait_out(self, url: str, error: RateLimitError, count: int, waited: float) -> float:
        """Wait as long as the server asks, and return how long that was."""
        host = urlsplit(url).netloc
        wait = max(error.wait, FIRST_WAIT_SECONDS) if error.wait else _back_off(count + 2)
        if waited + wait > self.patience or host in self._waited_out:
            self._waited_out.add(host)
            asked = f", and asks for {error.wait:,.0f} s more" if error.wait else ""
            raise InputError(
                f"{url}: the server still limits our requests ({error}) after {waited:,.0f} s"
                f"{asked}. Run the same command later."
            ) from error
        if time.monotonic() - self._last_notice > _SECONDS_BETWEEN_NOTICES:
            self._last_notice = time.monotonic()
            logger.warning(
                "%s limits our requests (%s). Waiting %.0f s, and up to %.0f min in all.",
                *(host, error, wait, self.patience / 60),
            )
        self.stopped.wait(wait)
        return wait

    def read(self, url: str, form: Mapping[str, str] | None = None) -> bytes:
        """A small reply, in memory. With `form`, the request is a POST."""
        return self.retrying(url, lambda: self._read_once(url, form))

    def json(
        self,
        url: str,
        form: Mapping[str, str] | None = None,
        check: Callable[[dict[str, Any]], object] = bool,
    ) -> dict[str, Any]:
        """`check` sees each reply, and raises TransientError to have it asked for again."""

        def attempt() -> dict[str, Any]:
            body = self._read_once(url, form)
            try:
                reply = json.loads(body)
            except (ValueError, RecursionError):
                reply = None
            if not isinstance(reply, dict):
                raise InputError(f"{url}: expected a JSON object, and got {body[:80]!r}.")
            check(reply)
            return reply

        return self.retrying(url, attempt)

    def _read_once(self, url: str, form: Mapping[str, str] | None) -> bytes:
        body = bytearray()
        with self.request("POST" if form else "GET", url, data=form) as response:
            for chunk in response.iter_content(1 << 20):
                body += chunk
                if len(body) > _MAX_TEXT_BYTES:
                    raise InputError(f"{url}: the reply is over {_MAX_TEXT_BYTES:,} bytes.")
        return bytes(body)


def _back_off(count: int) -> float:
    wait = FIRST_WAIT_SECONDS * 2 ** min(count, 16) * random.uniform(0.25, 0.5)
    return min(wait, _LONGEST_WAIT_SECONDS)


def _retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a reply asks us to wait, as a number or until a date; else 0."""
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
        return float(text)
    try:
        until, now = parsedate_tz(text), parsedate_tz(headers.get("Date", ""))
        # By the server's own clock, since ours may differ.
        return max(mktime_tz(until) - (mktime_tz(now) if now else time.time()), 0) if until else 0
    except (ValueError, OverflowError):
        return 0


def base_url(url: str, flag: str) -> str:
    """A server's address as given to `flag`, ready to have paths joined to it."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            return url.rstrip("/")
    except ValueError:
        pass
    raise InputError(f"{flag}: '{url}' is not an http:// or https:// URL.")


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
