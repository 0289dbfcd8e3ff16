"""The dull faults of a host: an output that nobody reads, few descriptors, a proxy."""

import asyncio
import collections
import contextlib
import http.server
import json
import os
import subprocess
import sys
import threading

import psutil

from baton.runtime.descriptors import raise_descriptor_limit
from tests.support.processes import environment, wait_until

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


class Unread:
    """`python -m module`, whose output is left in its pipe until `read_on`."""

    def __init__(self, module, *args, files=None, env=None):
        """`files` is the limit on open files, as `soft:hard`."""
        limit = ("prlimit", f"--nofile={files}") if files else ()
        self.process = subprocess.Popen(
            [*limit, sys.executable, "-m", module, *map(str, args)],
            env=environment(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._output = bytearray()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def read_on(self, text, seconds=20):
        """Read until `text` has come, and return all the output so far."""
        descriptor = self.process.stdout.fileno()
        os.set_blocking(descriptor, False)

        def has_come():
            with contextlib.suppress(BlockingIOError):
                while data := os.read(descriptor, 2**16):
                    self._output += data
            return text.encode() in self._output

        wait_until(has_come, lambda: f"{text!r} after {self._output[-3000:]}", seconds)
        return self._output.decode(errors="replace")


def burst(port, count, body, seconds=60):
    """Count the statuses of requests whose connections all open before any is written to."""
    data = json.dumps(body).encode()
    request = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    request += b"Content-Length: %d\r\n\r\n%b" % (len(data), data)

    async def ask(reader, writer):
        writer.write(request)
        return int((await reader.readline()).split()[1])

    async def ask_all():
        streams = [await asyncio.open_connection("127.0.0.1", port) for _ in range(count)]
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.gather(*(ask(*stream) for stream in streams))
        finally:
            for _, writer in streams:  # only now, as a client with a pool of connections would
                writer.close()

    raise_descriptor_limit()
    return collections.Counter(asyncio.run(ask_all()))


@contextlib.contextmanager
def refusing_proxy():
    """Yields the variables that send everything to it, and the targets that it was asked for."""
    targets = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def refuse(self):
            targets.append(self.path)
            self.send_error(403)

        do_GET = do_HEAD = do_POST = do_CONNECT = refuse

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        variables = dict.fromkeys(_PROXY_VARIABLES, f"http://127.0.0.1:{server.server_port}")
        variables["no_proxy"] = ""
        try:
            yield variables | {name.upper(): value for name, value in variables.items()}, targets
        finally:
            server.shutdown()
