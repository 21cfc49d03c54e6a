"""As much of the hub's HTTP interface as its own client needs to download, served on this machine."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "1" * 40


@contextmanager
def local_hub(models, cache, monkeypatch, commits=None):
    """Yields the list of files that were fetched. Any other id is missing, except that `org/gated` is gated.

    `commits` gives the commit and the folder of a revision, for a model that has several.
    """
    fetched = []
    commits = {} if commits is None else commits

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            address = re.match(r"/(?:api/models/)?([^/]+/[^/?]+)/?(\w*)/?([^/?]*)/?([^?]*)", self.path)
            model, verb, revision, rest = address.groups()
            if model not in models:
                gated = model == "org/gated"
                return self.answer(401, b"", {"X-Error-Code": "GatedRepo" if gated else "RepoNotFound"})
            known = {"main": (COMMIT, models[model]), COMMIT: (COMMIT, models[model])} | commits
            if (revision or "main") not in known:
                return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
            commit, folder = known[revision or "main"]
            files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
            digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
            if verb == "resolve":
                fetched.extend([rest] * (self.command == "GET"))
                return self.answer(200, files[rest], {"ETag": digests[rest], "X-Repo-Commit": commit})
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
            info = {"id": model, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(tree if verb == "tree" else info).encode(), {})

        do_HEAD = do_GET

        def answer(self, status, content, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield fetched
        finally:
            server.shutdown()
