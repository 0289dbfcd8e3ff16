"""The files that a process's flags name. A pod has none of this machine's."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from baton.errors import BatonError
from baton.graph.render.manifests import Manifest, digest, manifest
from baton.settings.schema.setting import Setting, settings_of
from baton.settings.schema.yaml_file import read_text

FOLDER = "/etc/baton"

_INCLUDED = ("extra_engine_args", "custom_jinja_template")  # never a key or a certificate
_CONFIG_MAP_BYTES = 2**20


class Files:
    """Named by their contents, so that a change replaces the pods that read them."""

    def __init__(self, graph: str) -> None:
        self._graph = graph
        self._texts: dict[str, str] = {}
        self.not_included: list[str] = []
        self.volume = {"name": "files", "configMap": {"name": f"{graph}-files"}}
        self.mount = {"name": "files", "mountPath": FOLDER, "readOnly": True}

    def with_mounted_paths(self, cls: type, argv: Sequence[str]) -> tuple[str, ...]:
        """The same flags, for a container with `mount`."""
        by_flag = {flag: setting for setting in settings_of(cls) for flag in setting.flags}
        return tuple(self._rewrite(by_flag.get(word.partition("=")[0]), word) for word in argv)

    def are_read_by(self, argv: Sequence[str]) -> bool:
        return any(word.endswith(f"={FOLDER}/{name}") for word in argv for name in self._texts)

    def config_maps(self) -> Iterator[Manifest]:
        if sum(len(text.encode()) for text in self._texts.values()) > _CONFIG_MAP_BYTES:
            raise BatonError(
                "the graph's engine files and templates are over a ConfigMap's 1 MiB; put them "
                "into the image, and name them by a path that this machine does not have"
            )
        if self._texts:
            yield manifest("v1", "ConfigMap", f"{self._graph}-files", self._graph, data=self._texts)

    def _rewrite(self, setting: Setting | None, word: str) -> str:
        flag, _, text = word.partition("=")
        if setting and setting.kind is dict and text.startswith("@"):
            return f"{flag}={json.dumps(setting.convert(text, flag))}"
        if not (setting and setting.kind is Path and text):
            return word
        path: Path = setting.convert(text, flag)
        if setting.name not in _INCLUDED or not os.path.isfile(path):  # noqa: PTH113
            self.not_included.append(word)
            return word
        content = read_text(path)
        name = f"{digest(content)}-{re.sub(r'[^A-Za-z0-9_.-]', '_', path.name)[-100:]}"
        self._texts[name] = content
        return f"{flag}={FOLDER}/{name}"
