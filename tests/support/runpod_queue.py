"""RunPod's side of the job loop, on loopback, for a worker that runs the real SDK.

with running_worker(tmp_path, {"TRTLLM_MODEL": model}) as worker:
    worker.queue.run({"prompt": "Hi"}).output
"""

import contextlib
import itertools
import json
import os
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, urlsplit

from huggingface_hub.constants import HF_HOME

from baton.graph.control.process_table import processes
from baton.runtime.state import StateDir
from tests.support.graphs import Metrics
from tests.support.processes import Running, wait_until

MODULE = "baton.gateways.runpod"


@contextlib.contextmanager
def sdk_environment(folder):
    """Yields the variables that keep the SDK on loopback, while it hides the developer's own."""
    home = Path(folder, "home")
    home.mkdir(exist_ok=True)
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RUNPOD_")}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield {
            # Without these two, the job loop connects to a public address as it starts.
            "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",
            "RUNPOD_SKIP_GPU_CHECK": "true",
            "HOME": home,  # the SDK reads a key from there
            "HF_HOME": HF_HOME,
            "BATON_DEVICE": "cpu",
        }


@dataclass
class Job:
    id: str
    input: object
    streamed: list = field(default_factory=list)
    result: dict | None = None
    # While it is clear, the worker's POST of a streamed piece gets no answer.
    flowing: threading.Event = field(default_factory=threading.Event)

    def wait(self, seconds=60):
        wait_until(lambda: self.result is not None, f"the end of {self.input}", seconds)
        return self

    @property
    def output(self):
        assert "output" in self.result, self.result
        return self.result["output"]

    @property
    def error(self):
        return json.loads(self.result["error"])


class JobQueue(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.jobs = {}
        self.poll_seconds = 0.5
        self.polled = threading.Event()
        self._waiting = {"job-take": [], "job-stop": []}
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def variables(self):
        url = f"http://127.0.0.1:{self.server_port}"
        return {
            "RUNPOD_WEBHOOK_GET_JOB": f"{url}/job-take/$ID?x=1",
            "RUNPOD_WEBHOOK_POST_STREAM": f"{url}/job-stream/$ID?x=1",
            "RUNPOD_WEBHOOK_POST_OUTPUT": f"{url}/job-done/$ID?x=1",
        }

    def submit(self, job_input, flowing=True):
        job = Job(f"job-{next(self._numbers)}", job_input)
        if flowing:
            job.flowing.set()
        self.jobs[job.id] = job
        self._put("job-take", {"id": job.id, "input": job_input})
        return job

    def run(self, job_input):
        return self.submit(job_input).wait()

    def cancel(self, job):
        self._put("job-stop", job.id)

    def poll(self, channel, most):
        self.polled.set()
        with self._changed:
            waiting = self._waiting[channel]
            self._changed.wait_for(lambda: waiting, self.poll_seconds)
            taken, waiting[:] = waiting[:most], waiting[most:]
        return taken

    def _put(self, channel, item):
        with self._changed:
            self._waiting[channel].append(item)
            self._changed.notify_all()


class _Request(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        route = url.path.split("/")[1]
        most = int(parse_qs(url.query).get("batch_size", [100 if route == "job-stop" else 1])[0])
        if not (taken := self.server.poll(route.removesuffix("-batch"), most)):
            return self._reply(204)
        shapes = {"job-take": taken[0], "job-take-batch": taken, "job-stop": {"jobsToStop": taken}}
        return self._reply(200, json.dumps(shapes[route]).encode())

    def do_POST(self):
        _, route, job_id = urlsplit(self.path).path.split("/")
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        job = self.server.jobs[job_id]
        if route == "job-done":
            job.result = body
        else:
            job.streamed.append(body["output"])
            job.flowing.wait(60)
        self._reply(200)

    def _reply(self, status, body=b""):
        with contextlib.suppress(ConnectionError):  # the worker has cancelled the job, or ended
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Worker(Running):
    def __init__(self, folder, queue, env):
        self.queue = queue
        self._state_dir = StateDir(Path(folder, "state"))
        with sdk_environment(folder) as safe:
            own = {"BATON_STATE_DIR": self._state_dir.path}
            super().__init__(MODULE, env=safe | queue.variables | own | env)

    def members(self):
        return {member.name: member for member in processes(self._state_dir)}

    def metrics(self, name):
        return Metrics(self.members()[name].metrics_url)


@contextlib.contextmanager
def running_worker(folder, env):
    with JobQueue() as queue, Worker(folder, queue, env) as worker:
        worker.wait_for_output("Starting Serverless Worker", seconds=240)
        assert queue.polled.wait(30), worker.output
        yield worker
