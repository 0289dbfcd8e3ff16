"""Sends requests one at a time through a split graph on a busy machine, and finds the slowest.

    python -m tests.chaos.soak --requests 50000

With no other request to wake a sleeping thread, one lost wake-up shows as a request that hangs.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.graphs import running_graph, split
from tests.support.tiny_models import save_tiny_model

LIMIT_SECONDS = 5
_GIVE_UP_SECONDS = 30


@contextlib.contextmanager
def busy_processors(niceness):
    loop = f"import os\nos.nice({niceness})\nwhile os.getppid() == {os.getpid()}: pass"
    loops = [subprocess.Popen([sys.executable, "-c", loop]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for process in loops:
            process.kill()
            process.wait()


def timed_requests(graph, count):
    """The seconds of each, and what was wrong with it. The client is a light one on purpose."""
    pick = random.Random(0)
    connection = http.client.HTTPConnection("127.0.0.1", graph.port, timeout=_GIVE_UP_SECONDS)
    with contextlib.closing(connection):
        for _ in range(count):
            prompt = pick.choices(range(3, 259), k=pick.randint(1, 80))
            body = {"model": graph.model, "prompt": prompt, "max_tokens": 2, "ignore_eos": True}
            began, problem = time.monotonic(), None
            try:
                headers = {"Content-Type": "application/json"}
                connection.request("POST", "/v1/completions", json.dumps(body), headers)
                response = connection.getresponse()
                text = response.read()
                if response.status != 200 or json.loads(text)["usage"]["completion_tokens"] != 2:
                    problem = f"status {response.status}: {text!r}"
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                problem = repr(error)
            yield time.monotonic() - began, problem


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--niceness", type=int, default=0, help="of the loops that load the CPU")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="baton-soak-"))
    times, problems = [], []
    with (
        running_graph(folder, save_tiny_model(folder / "model"), split()) as graph,
        busy_processors(options.niceness),
    ):
        psutil.cpu_percent()
        for seconds, problem in timed_requests(graph, options.requests):
            times.append(seconds)
            if problem or seconds > LIMIT_SECONDS:
                problems.append(f"request {len(times)} took {seconds:.1f} s: {problem or 'slow'}")
                print(problems[-1], flush=True)
            if len(times) % 1000 == 0:
                print(f"{len(times)} requests; the slowest took {max(times):.2f} s", flush=True)
        busy = psutil.cpu_percent()
        pulls = graph.metrics("decode-0").value("baton_kv_transfers_total", outcome="ok")
        (folder / "graph.log").write_text(graph.output)
    median, p999 = statistics.median(times), statistics.quantiles(times, n=1000)[-1]
    print(f"{len(times)} requests, {pulls:.0f} pulls, processors {busy:.0f}% busy")
    print(f"median {median * 1e3:.0f} ms, p99.9 {p999 * 1e3:.0f} ms, slowest {max(times):.2f} s")
    print(f"{len(problems)} problems; the log is in {folder}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
