"""moto's S3 on loopback, for the real s3fs to talk to. It counts requests, and fails on demand."""

import functools
import itertools
import logging
import os
import threading
from collections import Counter
from pathlib import Path
from typing import NamedTuple

ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
}
_ERRORS = {"403 Forbidden": "AccessDenied", "503 Service Unavailable": "SlowDown"}
DENIED, BUSY = _ERRORS


class Request(NamedTuple):
    kind: str
    """GET, HEAD, LIST, PUT, COPY, PART, POST or DELETE."""
    path: str
    size: int
    """Of the data that it sends."""

    @property
    def changes(self):
        return self.kind not in ("GET", "HEAD", "LIST")


class Server:
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.environment = ENVIRONMENT | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.server_port}"
        }
        os.environ.update(self.environment)
        self._numbers = itertools.count()
        self.reset()

    def reset(self):
        self.requests, self.bytes_sent = [], 0
        self.before = lambda request: None
        """Sees each request first. If it returns DENIED or BUSY, that is the answer."""

    @property
    def counts(self):
        return Counter(request.kind for request in self.requests)

    def _answer(self, environ, start):
        kind, query = environ["REQUEST_METHOD"], environ["QUERY_STRING"]
        if "list-type" in query:
            kind = "LIST"
        elif "HTTP_X_AMZ_COPY_SOURCE" in environ:
            kind = "COPY"
        elif "partNumber" in query:
            kind = "PART"
        size = environ.get("HTTP_X_AMZ_DECODED_CONTENT_LENGTH") or environ.get("CONTENT_LENGTH")
        self.requests.append(request := Request(kind, environ["PATH_INFO"], int(size or 0)))
        if (status := self.before(request)) in _ERRORS:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start(status, [("Content-Type", "application/xml")])
            return [
                b"<Error><Code>%s</Code><Message>Injected</Message></Error>"
                % _ERRORS[status].encode()
            ]
        body = list(self._moto(environ, start))
        if kind == "GET":
            self.bytes_sent += sum(map(len, body))
        return body

    @property
    def _backend(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        return s3_backends[DEFAULT_ACCOUNT_ID]["aws"]

    def bucket(self):
        name = f"bucket{next(self._numbers)}"
        self._backend.create_bucket(name, "us-east-1")
        return f"s3://{name}"

    def empty(self):
        self._backend.reset()

    def buckets(self):
        return sorted(self._backend.buckets)

    def put(self, url, files):
        """`files` is a local folder, or bytes by name. Like all below, it makes no request."""
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        if isinstance(files, Path):
            paths = filter(Path.is_file, files.rglob("*"))
            files = {str(path.relative_to(files)): path.read_bytes() for path in paths}
        for name, data in files.items():
            self._backend.put_object(bucket, f"{prefix}/{name}".lstrip("/"), data)
        return url

    def snapshot(self, url):
        """Every object under the URL, with its bytes."""
        bucket, _, prefix = f"{url}/".removeprefix("s3://").partition("/")
        keys = self._backend.get_bucket(bucket).keys
        return {n.removeprefix(prefix): keys[n].value for n in list(keys) if n.startswith(prefix)}

    def open_uploads(self, url):
        return list(self._backend.get_bucket(url.split("/")[2]).multiparts)


@functools.cache
def server():
    """One for the process, since s3fs keeps its connections."""
    return Server()
