"""An imitation of W&B's server on loopback, with enough of it for the real SDK to send a run."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    """``rows`` has the history that it has taken. It answers 403 to what ``refused`` names."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rows, self.refused = [], None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.shutdown(), self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        if not self.path.startswith(("/graphql", "/files/")):
            return self.answer({}, 404)
        if self.server.refused and self.server.refused in self.path + body.decode():
            return self.answer({"errors": [{"message": "permission denied"}]}, 403)
        request = json.loads(body)
        if self.path.endswith("file_stream"):
            history = request.get("files", {}).get("wandb-history.jsonl", {})
            self.server.rows += map(json.loads, history.get("content", ()))
            return self.answer({"exitcode": None, "limits": {}})
        name = (request.get("variables") or {}).get("name")
        project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "me"}}
        run = {"id": "r", "name": name, "displayName": "run", "project": project}
        data = {
            "viewer": {"id": "v", "entity": "me", "username": "me", "teams": {"edges": []}},
            "upsertBucket": {"bucket": run, "inserted": True},
            "createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []},
            "serverInfo": {"features": []},
            "model": {"bucket": None},
        }
        self.answer({"data": data})

    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args): ...
