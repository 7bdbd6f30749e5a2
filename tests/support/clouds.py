"""Google Cloud Storage and Azure Blob Storage on loopback, for the real gcsfs and adlfs.

GCS is gcp-storage-emulator. Azure is a small server here, unless Microsoft's `azurite-blob` is on
PATH.
"""

import atexit
import base64
import functools
import itertools
import logging
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from http.server import HTTPServer
from urllib.parse import unquote, urlsplit
from xml.sax.saxutils import escape

import fsspec
from werkzeug import Request, Response
from werkzeug.serving import make_server

_numbers = itertools.count()
_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


def _serve(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def contents(url):
    """Every object under the URL, with its bytes, as a new client sees them."""
    store, path = fsspec.url_to_fs(url, skip_instance_cache=True)
    return {name.removeprefix(f"{path}/"): store.cat_file(name) for name in store.find(f"{path}/")}


@functools.cache
def _gcs():
    from gcp_storage_emulator.server import RequestHandler
    from gcp_storage_emulator.storage import Storage

    class Handler(RequestHandler):
        def do_POST(self):
            # Google takes the parts of an upload by POST or PUT, and the emulator only by PUT.
            return self.do_PUT() if "upload_id=" in self.path else super().do_POST()

    class Server(HTTPServer):
        request_queue_size = 128

    server = Server(("127.0.0.1", 0), functools.partial(Handler, Storage(use_memory_fs=True)))
    os.environ["STORAGE_EMULATOR_HOST"] = _serve(server)
    fsspec.config.conf["gs"] = {"token": "anon", "project": "test"}
    return fsspec.filesystem("gs")


def gcs_bucket():
    _gcs().mkdir(name := f"bucket{next(_numbers)}")
    return f"gs://{name}"


class BlobService:
    """The requests of the Blob service that adlfs makes."""

    def __init__(self):
        self.containers, self._blocks = {}, {}
        self.copy = self.write
        """Carries out a copy. A test may put a slow or a failing one here."""

    def write(self, blobs, name, data):
        blobs[name] = data, f'"0x{next(_numbers):X}"'

    def __call__(self, environ, start):
        response = self._answer(Request(environ))
        response.headers.setdefault("ETag", '"0x0"')
        response.headers["Last-Modified"] = _DATE
        return response(environ, start)

    def _answer(self, request):
        container, _, name = request.path.removeprefix("/test/").partition("/")
        data = request.get_data()
        if not name and request.method == "PUT":
            self.containers[container] = {}
            return Response(status=201)
        if (blobs := self.containers.get(container)) is None:
            return _error(404, "ContainerNotFound")
        if not name:
            return self._list(container, blobs, request.args)
        if request.method == "PUT":
            return self._put(request, blobs, name, data)
        if name not in blobs:
            return _error(404, "BlobNotFound")
        if request.method == "DELETE":
            del blobs[name]
            return Response(status=202)
        data, tag = blobs[name]
        headers = {"ETag": tag, "x-ms-blob-type": "BlockBlob"}
        if "x-ms-range" not in request.headers:
            return Response(data, headers=headers)
        first, last = map(int, re.findall(r"\d+", request.headers["x-ms-range"]))
        if first >= len(data):
            return _error(416, "InvalidRange")
        part = data[first : last + 1]
        headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(data)}"
        return Response(part, 206, headers)

    def _put(self, request, blobs, name, data):
        if request.headers.get("If-None-Match") == "*" and name in blobs:
            return _error(409, "BlobAlreadyExists")
        if source := request.headers.get("x-ms-copy-source"):
            if (found := blobs.get(unquote(urlsplit(source).path).split("/", 3)[3])) is None:
                return _error(404, "BlobNotFound")
            self.copy(blobs, name, found[0])
            status = "success" if blobs[name][0] == found[0] else "pending"
            return Response(status=202, headers={"x-ms-copy-status": status})
        if request.args.get("comp") == "block":
            self._blocks[name, request.args["blockid"]] = data
        elif request.args.get("comp") == "blocklist":
            blocks = re.findall(r"<Latest>(.*?)</Latest>", data.decode())
            self.write(blobs, name, b"".join(self._blocks.pop((name, b)) for b in blocks))
        else:
            self.write(blobs, name, data)
        return Response(status=201)

    def _list(self, container, blobs, args):
        prefix, entries = args.get("prefix", ""), {}
        for name, (data, tag) in sorted(blobs.copy().items()):
            step, slash, _ = name.removeprefix(prefix).partition("/")
            if name.startswith(prefix) and slash and args.get("delimiter"):
                entries[step] = f"<BlobPrefix><Name>{escape(prefix + step)}/</Name></BlobPrefix>"
            elif name.startswith(prefix):
                entries[name] = (
                    f"<Blob><Name>{escape(name)}</Name><Properties><Etag>{tag[1:-1]}</Etag>"
                    f"<Last-Modified>{_DATE}</Last-Modified><BlobType>BlockBlob</BlobType>"
                    f"<Content-Length>{len(data)}</Content-Length></Properties></Blob>"
                )
        return Response(
            f'<EnumerationResults ServiceEndpoint="" ContainerName="{container}">'
            f"<Prefix>{escape(prefix)}</Prefix><Blobs>{''.join(entries.values())}</Blobs>"
            "<NextMarker/></EnumerationResults>",
            mimetype="application/xml",
        )


def _error(status, code):
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return Response(body, status, {"x-ms-error-code": code}, "application/xml")


def _start_azurite(key):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = "--silent", "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"
    process = subprocess.Popen(
        ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags],
        env=os.environ | {"AZURITE_ACCOUNTS": f"test:{key}"},
    )
    atexit.register(process.terminate)
    while process.poll() is None:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return f"http://127.0.0.1:{port}"
        time.sleep(0.5)
    raise RuntimeError("azurite-blob did not start")


@functools.cache
def blob_service():
    """Start the server. Return it, or None if it is Azurite."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    key = base64.b64encode(b"test").decode()
    service = None if shutil.which("azurite-blob") else BlobService()
    if service:
        address = _serve(make_server("127.0.0.1", 0, service, threaded=True))
    else:
        address = _start_azurite(key)
    os.environ["AZURE_STORAGE_CONNECTION_STRING"] = (
        f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey={key};"
        f"BlobEndpoint={address}/test"
    )
    return service


def azure_bucket():
    blob_service()
    fsspec.filesystem("az").mkdir(name := f"bucket{next(_numbers)}")
    return f"az://{name}"
