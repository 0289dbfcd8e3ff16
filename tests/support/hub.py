"""A Hugging Face Hub on loopback that has one model, `maker/model`."""

import contextlib
import json
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        name, status = path.rpartition("/")[2], 200
        commit = COMMIT if COMMIT in path else self.server.listed_commit
        self.server.asked = True
        if "/resolve/" in path:
            data = files[name]
            self.server.fetched.add(name)
        elif "/tree/" in path:
            status = 200 if commit == COMMIT else 404
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            data = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": each} for each in files]
            data = json.dumps({"id": "maker/model", "sha": commit, "siblings": siblings}).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", sha1(name.encode()).hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving_hub(files, cache, listed_commit=COMMIT):
    """Its files are those of COMMIT. A mirror that lags lists `main` at a commit that it has lost.

    The server's `env` points a process at it, and `asked` and `fetched` tell what it was asked.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.files, server.listed_commit = files, listed_commit
        server.fetched, server.asked = set(), False
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": 0,
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
