"""A real gateway for a test.

from tests.support.gateways import gateway  # a fixture in front of `split_graph`

gateway.post("/v2/models/ensemble/generate", {"text_input": "Hi", "max_tokens": 4}).json()
gateway.sentences(["Hi", "Bye"], max_length=4)
"""

import contextlib
import http.client
import json
from dataclasses import dataclass

import numpy as np
import openai
import pytest

from baton.runtime.addresses import free_port
from tests.support.processes import Running

KEY = "a-key-for-tests"


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    def events(self):
        """The JSON of each server-sent event, of which the body must wholly consist."""
        *events, rest = self.body.split(b"\n\n")
        assert rest == b"" and all(event.startswith(b"data: ") for event in events), self.body
        return [json.loads(event[6:]) for event in events]


class GatewayClient:
    def __init__(self, port, key=KEY):
        self.port = port
        self.key = key
        self.url = f"http://127.0.0.1:{port}"

    @property
    def headers(self):
        """A new dict each time, since Triton's client writes into it."""
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    @contextlib.contextmanager
    def sent(self, method, path, body=None, headers=None):
        """The connection, with the request sent as written. A header of None is left out."""
        headers = self.headers | (headers or {})
        if isinstance(body, dict):
            body = json.dumps(body)
            headers = {"Content-Type": "application/json"} | headers
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        with contextlib.closing(connection):
            given = {name: value for name, value in headers.items() if value is not None}
            connection.request(method, path, body, given)
            yield connection

    def request(self, method, path, body=None, headers=None):
        with self.sent(method, path, body, headers) as connection:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)

    def triton(self):
        """Triton's own client. Each call needs `headers=gateway.headers`."""
        from tritonclient.http import InferenceServerClient

        return InferenceServerClient(f"127.0.0.1:{self.port}", network_timeout=120)

    def sentences(self, prompts, model="ensemble", **settings):
        """/infer through Triton's client, with binary tensors."""
        with self.triton() as client:
            result = client.infer(model, tensors(prompts, **settings), headers=self.headers)
        return [row[0].decode() for row in result.as_numpy("sentences")]


def tensors(prompts, binary=True, **settings):
    """The inputs as NeMo's client builds them, with each setting on every row."""
    from tritonclient.http import InferInput
    from tritonclient.utils import np_to_triton_dtype

    arrays = {"prompts": np.array([[prompt.encode()] for prompt in prompts], object)}
    for name, value in settings.items():
        kind = np.int64 if isinstance(value, int) else np.float32
        arrays[name] = np.full((len(prompts), 1), value, kind)
    return [
        InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary_data=binary
        )
        for name, array in arrays.items()
    ]


class Gateway(Running, GatewayClient):
    """Started, but not waited for: most tests want `running_gateway`."""

    def __init__(self, folder, frontend_urls, *flags, key=KEY):
        GatewayClient.__init__(self, free_port(), key)
        flags += tuple(f"--frontend-url={url}" for url in frontend_urls)
        env = {"BATON_API_KEY": key or "", "BATON_STATE_DIR": folder}
        Running.__init__(self, "baton.gateways", f"--port={self.port}", *flags, env=env)


@contextlib.contextmanager
def running_gateway(folder, frontend_urls, *flags, key=KEY):
    with Gateway(folder, frontend_urls, *flags, key=key) as gateway:
        gateway.wait_for_output("Listening at")
        yield gateway
        assert "Traceback" not in gateway.output


@pytest.fixture(scope="module")
def gateway(split_graph, tmp_path_factory):
    with running_gateway(tmp_path_factory.mktemp("gateway"), [split_graph.url]) as running:
        yield running
