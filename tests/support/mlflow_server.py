"""MLflow's real server on loopback, which can be killed and started again at the same address."""

import os
import socket
import subprocess
import sys

from tests.support.processes import eventually

# The first process imports MLflow once, and forks a server whenever it is sent a line.
_SERVE = """
import logging, os, sys
from werkzeug.serving import make_server
from mlflow.server import app

def behind_a_proxy(request, respond):
    if os.path.exists(sys.argv[2]) and request["REQUEST_METHOD"] == "PUT":
        request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
        with open(sys.argv[2]) as refusal:
            respond(refusal.read(), [])
        return []
    return app(request, respond)

logging.getLogger("werkzeug").setLevel(logging.ERROR)
for _ in sys.stdin:
    if not (child := os.fork()):
        server = make_server("127.0.0.1", int(sys.argv[1]), behind_a_proxy, threaded=True)
        print(os.getpid(), flush=True)
        server.serve_forever()
    os.waitpid(child, 0)
"""


class MlflowServer:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.uri, self.pid = f"http://127.0.0.1:{self.port}", None
        self.artifacts = folder / "artifacts"
        # While this file exists, uploads are answered with the HTTP status in it.
        self.refusal = folder / "refusal"
        variables = {
            "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/mlflow.db",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
            "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(self.artifacts),
            "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "1",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", _SERVE, str(self.port), self.refusal]
        self._parent = subprocess.Popen(command, env=os.environ | variables, **pipes)

    def start(self):
        if self.pid is None:
            print(file=self._parent.stdin, flush=True)
            self.pid = int(self._parent.stdout.readline())

    def kill(self):
        if self.pid is not None:
            pid, self.pid = self.pid, None
            os.kill(pid, 9)
            eventually(lambda: not os.path.exists(f"/proc/{pid}"))

    def close(self):
        self.kill()
        self._parent.communicate()

    def client(self):
        import mlflow

        return mlflow.MlflowClient(self.uri)

    def points(self, run_id, name):
        history = self.client().get_metric_history(run_id, name)
        return sorted((each.step, each.value) for each in history)
