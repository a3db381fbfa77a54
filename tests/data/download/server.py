"""A file server on the loopback interface that misbehaves on request, and lists like S3."""

import hashlib
import threading
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

PAGE_SIZE = 4


class Server:
    """`faults[path]` lists what the next GETs of a path meet: a status, "drop", "cut", "corrupt".

    A status may come with headers, as `(429, {...})`. `routes[path]` is a function from a
    request's form to its reply, or to a status and a reply.
    """

    def __init__(self):
        self.files = {}
        self.routes = {}
        self.faults = defaultdict(list)
        self.headers = defaultdict(dict)
        self.sent = Counter()
        self.requests = []
        self.agents = set()
        self.redirects = False
        self.honours_ranges = True
        self._http = _Listener(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def listing(self, bucket, query):
        prefix, start = query["prefix"][0], int(query.get("continuation-token", ["+0"])[0])
        paths = sorted(path for path in self.files if path.startswith(bucket + prefix))
        entries = "".join(
            f"<Contents><Key>{escape(path.removeprefix(bucket))}</Key>"
            f"<ETag>&quot;{md5(self.files[path])}&quot;</ETag>"
            f"<Size>{len(self.files[path])}</Size></Contents>"
            for path in paths[start : start + PAGE_SIZE]
        )
        more = start + PAGE_SIZE < len(paths)
        token = f"<NextContinuationToken>+{start + PAGE_SIZE}</NextContinuationToken>" * more
        return (
            '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
            f"<IsTruncated>{str(more).lower()}</IsTruncated>{token}{entries}</ListBucketResult>"
        ).encode()


def md5(content):
    return hashlib.md5(content).hexdigest()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 64  # A connection that finds the queue full waits for a second.


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, target = self.server.owner, urlsplit(self.path)
        if server.redirects and not target.path.startswith("/moved/"):
            return self._reply(302, b"", {"Location": f"/moved{self.path}"})
        path, query = unquote(target.path).removeprefix("/moved"), parse_qs(target.query)
        server.requests.append((self.command, path))
        server.agents.add(self.headers["User-Agent"])
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        fault = server.faults[path].pop(0) if self.command != "HEAD" and server.faults[path] else ""
        if fault == "drop":
            return None
        if isinstance(fault, int):
            return self._reply(fault, b"no")
        if isinstance(fault, tuple):
            return self._reply(fault[0], b'{"status": "RATELIMIT"}', fault[1])
        if path in server.routes:
            reply = server.routes[path](form)
            return self._reply(*(reply if isinstance(reply, tuple) else (200, reply)))
        if "list-type" in query:
            return self._reply(200, server.listing(path, query))
        if path not in server.files:
            return self._reply(404, b"no such file")
        return self._send_file(server, path, fault)

    do_HEAD = do_POST = do_GET

    def _send_file(self, server, path, fault):
        content, status = server.files[path], 200
        headers = {"ETag": f'"{md5(content)}"', **server.headers[path]}
        is_current = self.headers.get("If-Range", headers["ETag"]) == headers["ETag"]
        if "Range" in self.headers and is_current and server.honours_ranges:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            if start >= len(content):
                return self._reply(416, b"")
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
            content, status = content[start:], 206
        headers["Content-Length"] = len(content)
        body = {"cut": content[: len(content) // 2], "corrupt": content[::-1]}.get(fault, content)
        if self.command == "GET":
            server.sent[path] += len(body)
        return self._reply(status, body, headers)

    def _reply(self, status, body, headers=()):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
