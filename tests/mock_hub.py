"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        repo, _, rest = path.removeprefix("/api/models").lstrip("/").partition("/resolve/")
        if hub.broken:
            return self.reply(503)
        if repo not in hub.repos:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        files = hub.repos[repo]
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        if not rest:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(listing).encode())
        if repo in hub.gated:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        name = rest.partition("/")[2]
        body = files[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if self.command == "GET" and name == hub.stalled_file:
            self.reply(200, body[: len(body) // 2], headers | {"Content-Length": len(body)})
            hub.stalling.set()
            return hub.resume.wait(60)
        return self.reply(200, body, headers)

    do_HEAD = do_GET


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.gated, self.requests = {}, set(), []
        self.broken = False
        self.stalled_file, self.stalling, self.resume = None, threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo, folder, extra=None):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.repos[repo] = files | (extra or {})

    def downloads(self):
        return [path.split("/", 5)[5] for method, path in self.requests if method == "GET" and "/resolve/" in path]

    def __exit__(self, *_):
        self.resume.set()
        self.shutdown()
        self.server_close()
