"""The few calls that Baton makes to etcd, through its JSON gateway, with Dynamo's variables."""

import base64
import http.client
import json
import ssl
from collections.abc import Mapping
from typing import Any

from baton.errors import BatonError
from baton.runtime.fetch import fetch

ENDPOINTS_VARIABLE = "ETCD_ENDPOINTS"

_ANSWER_SECONDS = 2
_MODEL_CARDS = "v1/mdc/"


class Etcd:
    """Each method blocks, and raises `BatonError` if no endpoint takes the call."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        names = (name.strip() for name in environ[ENDPOINTS_VARIABLE].split(","))
        self.urls = [name if "://" in name else f"http://{name}" for name in names if name]
        self._environ = environ

    def read(self, prefix: str) -> dict[str, bytes]:
        return {
            base64.b64decode(entry["key"]).decode(): base64.b64decode(entry.get("value", ""))
            for entry in self._range(prefix)
        }

    def put(self, key: str, value: bytes, lease: int = 0) -> None:
        self._call("kv/put", {"key": _encoded(key), "value": _encoded(value), "lease": str(lease)})

    def keys_of_lease(self, lease: int) -> list[str] | None:
        """None if the lease has ended."""
        answer = self._call("lease/timetolive", {"ID": str(lease), "keys": True})
        if not int(answer.get("grantedTTL", 0)):
            return None
        return [base64.b64decode(key).decode() for key in answer.get("keys", ())]

    def put_first(self, key: str, value: bytes) -> bytes:
        """Store the value unless the key has one. Return the one that it has now."""
        name = {"key": _encoded(key)}
        transaction = {
            "compare": [name | {"target": "CREATE", "create_revision": 0}],
            "success": [{"request_put": name | {"value": _encoded(value)}}],
            "failure": [{"request_range": name}],
        }
        answer = self._call("kv/txn", transaction)
        if answer.get("succeeded"):
            return value
        return base64.b64decode(answer["responses"][0]["response_range"]["kvs"][0]["value"])

    def delete(self, key: str) -> None:
        self._call("kv/deleterange", {"key": _encoded(key)})

    def evict(self, worker_id: int) -> None:
        """Take a dead worker out of Dynamo's discovery, in which its id is that of its lease."""
        # The model card goes first: with a card and no instance, the frontend fails every request.
        for entry in self._range(_MODEL_CARDS, keys_only=True):
            if entry.get("lease") == str(worker_id):
                self._call("kv/deleterange", {"key": entry["key"]})
        self._call("lease/revoke", {"ID": str(worker_id)})

    def _range(self, prefix: str, keys_only: bool = False) -> list[dict[str, str]]:
        end = prefix[:-1] + chr(ord(prefix[-1]) + 1)
        query = {"key": _encoded(prefix), "range_end": _encoded(end), "keys_only": keys_only}
        return list(self._call("kv/range", query).get("kvs", ()))

    def _call(self, name: str, body: object) -> dict[str, Any]:
        problem: object = "it has no address"
        for url in self.urls:
            try:
                return self._post(url, name, body, self._credentials(url))
            except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
                problem = error
        raise BatonError(f"etcd at {', '.join(self.urls)}: {problem}")

    def _credentials(self, url: str) -> dict[str, str]:
        if not (user := self._environ.get("ETCD_AUTH_USERNAME")):
            return {}
        login = {"name": user, "password": self._environ.get("ETCD_AUTH_PASSWORD", "")}
        return {"Authorization": self._post(url, "auth/authenticate", login, {})["token"]}

    def _post(self, url: str, name: str, body: object, headers: dict[str, str]) -> dict[str, Any]:
        tls = self._tls() if url.startswith("https:") else None
        address = f"{url.rstrip('/')}/v3/{name}"
        status, text = fetch(address, _ANSWER_SECONDS, json.dumps(body), headers, tls)
        if status != 200:
            raise ValueError(f"HTTP {status}: {text.strip()[:200]}")
        return dict(json.loads(text))

    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self._environ.get("ETCD_AUTH_CA") or None)
        if certificate := self._environ.get("ETCD_AUTH_CLIENT_CERT"):
            context.load_cert_chain(certificate, self._environ.get("ETCD_AUTH_CLIENT_KEY"))
        return context


def _encoded(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()
