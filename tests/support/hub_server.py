"""As much of the Hub's HTTP interface as huggingface_hub needs to download and upload."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Repo:
    files: dict = field(default_factory=dict)
    private: bool = False
    revisions: dict = field(default_factory=dict)

    def at(self, revision):
        """By a branch's or a tag's name, or by its commit."""
        commits = {repo.commit: repo for repo in self.revisions.values()}
        return (self.revisions | commits).get(revision, self)

    @property
    def commit(self):
        return _digest(repr(sorted(self.files.items())).encode())


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.requests, self.downloads = {}, [], []
        self.accepts_commits, self.role, self.commits = True, "write", 0
        self.large_files = {}
        self.during_upload = lambda: None


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def _answer(self, body, status=200, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def _serve(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.server.requests.append(path)
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path == "/api/whoami-v2":
            return self._answer({"name": "me", "auth": {"accessToken": {"role": self.server.role}}})
        if path.endswith("/info/lfs/objects/batch"):
            return self._batch(json.loads(body)["objects"])
        if path.startswith("/lfs/"):
            self.server.large_files[path.removeprefix("/lfs/")] = body
            return self._answer({})
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not found or found[1] not in self.server.repos:
            return self._answer({"error": "not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        name, action, revision, rest = found.groups()
        action = getattr(self, f"_{action or 'revision'}")
        return action(name, self.server.repos[name].at(revision or "main"), rest or body)

    do_GET = do_HEAD = do_POST = do_PUT = _serve

    def _create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        private = asked.get("private") or asked.get("visibility") == "private"
        self.server.repos.setdefault(name, Repo(private=private))
        self._answer({"url": f"{self.server.url}/{name}"}, status)

    def _revision(self, name, repo, _):
        files = [{"rfilename": path} for path in repo.files]
        self._answer({"id": name, "sha": repo.commit, "private": repo.private, "siblings": files})

    def _tree(self, name, repo, _):
        files = repo.files.items()
        self._answer(
            [{"type": "file", "path": p, "size": len(b), "oid": _digest(b)} for p, b in files]
        )

    def _resolve(self, name, repo, path):
        if self.command == "GET":
            self.server.downloads.append(path)
        headers = {"X-Repo-Commit": repo.commit, "ETag": f'"{_digest(repo.files[path])}"'}
        self._answer(repo.files[path], headers=headers)

    def _preupload(self, name, repo, body):
        self.server.during_upload()
        files = json.loads(body)["files"]
        for file in files:
            mode = "lfs" if file["path"].endswith(".safetensors") else "regular"
            file.update(uploadMode=mode, shouldIgnore=False)
        self._answer({"files": files})

    def _batch(self, objects):
        for each in objects:
            each["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{each['oid']}"}}
        self._answer({"transfer": "basic", "objects": objects})

    def _commit(self, name, repo, body):
        if not self.server.accepts_commits:
            return self._answer({"error": "storage quota exceeded"}, 403)
        self.server.commits += 1
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repo.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                repo.files[line["value"]["path"]] = self.server.large_files[line["value"]["oid"]]
            elif line["key"] == "deletedFile":
                del repo.files[line["value"]["path"]]
        address = f"{self.server.url}/{name}/commit/{repo.commit}"
        return self._answer({"commitUrl": address, "commitOid": repo.commit})
