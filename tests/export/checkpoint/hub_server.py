"""As much of the Hugging Face hub as its client needs to download, on loopback."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "someone/tiny"


def sha(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # Each one's files, by name.
        self.branches = {}
        self.advertised = None  # If set, the API names this commit, which the hub may not hold.
        self.downloaded = []
        self.bytes_in_parts = 0  # Sent for requests with a Range.
        self.token = None  # If set, the model is gated.
        self.requests = []  # Each one's time, and its "METHOD path".
        self.faults = {}  # By a pattern of "METHOD path": the statuses and headers to answer first.
        self.silent = None  # Requests that match this pattern get no answer.
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, folder, branch="main"):
        paths = [path for path in folder.rglob("*") if path.is_file()]
        commit = self.branches[branch] = sha(f"commit {len(self.commits)}".encode())
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        return commit

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        line = f"{self.command} {path}"
        hub.requests.append((time.monotonic(), line))
        if hub.silent and re.search(hub.silent, line):
            return hub.stopped.wait()
        for pattern, faults in hub.faults.items():
            if faults and re.search(pattern, line):
                status, headers = faults.pop(0)
                return self.answer(status, b"", headers)
        route = re.fullmatch(rf"(?:/api/models)?/{MODEL}(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not route:
            return self.refuse(401, "RepoNotFound")
        action, revision, name = route.groups()
        commit = hub.branches.get(revision or "main", revision)
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        files = hub.commits[commit]
        if action == "tree":
            tree = [
                {"type": "file", "path": each, "size": len(data), "oid": sha(data)}
                for each, data in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode(), {})
        if action != "resolve":
            about = {"id": MODEL, "sha": hub.advertised or commit}
            return self.answer(200, json.dumps(about).encode(), {})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.refuse(401, "GatedRepo")
        if name not in files:
            return self.refuse(404, "EntryNotFound")
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            start = int(wanted[1])
            part = files[name][start : int(wanted[2]) + 1]
            hub.bytes_in_parts += len(part)
            span = f"bytes {start}-{start + len(part) - 1}/{len(files[name])}"
            return self.answer(206, part, {"Content-Range": span})
        if self.command == "GET":
            hub.downloaded.append(name)
        self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{sha(files[name])}"'})

    do_HEAD = do_GET

    def refuse(self, status, code):
        self.answer(status, b"", {"X-Error-Code": code})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
