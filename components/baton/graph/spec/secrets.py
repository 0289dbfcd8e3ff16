"""Which of a graph's values are secret, and the variable that stands for each."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, count

from baton.gateways.settings import API_KEY_VARIABLE
from baton.graph.spec.graph import DEFAULT_KUBERNETES_SECRET, Secret
from baton.graph.spec.schema import SecretKeys
from baton.graph.spec.variables import REFERENCE, UnsetError, expand, names_in
from baton.settings.redaction import HIDDEN, redact

_SWITCHES = ("", "0", "1", "true", "false")  # as in HF_HUB_DISABLE_IMPLICIT_TOKEN: 1


class Secrets:
    def __init__(
        self,
        declared: Mapping[str, SecretKeys],
        referred_to: Iterable[str],
        environ: Mapping[str, str],
    ) -> None:
        """`declared` is the graph's `secrets`, and `referred_to` names every `${VARIABLE}`."""
        self._declared = declared
        self._environ = environ
        self._taken = {*declared, *referred_to}
        self._own_variables: dict[tuple[str, str], str] = {}
        self._unused_names: dict[str, Iterator[str]] = {}
        self.values: dict[str, str] = {}

    def inherited(self, api_key: Secret | None) -> dict[str, Secret]:
        """The declared ones, which every process gets if they are set, less the gateway's key."""
        of_gateway = (API_KEY_VARIABLE, *(api_key.sources if api_key else ()))
        return {
            name: replace(self._secret(name, True, self._environ.get(name)), sources=(name,))
            for name in self._declared
            if name not in of_gateway
        }

    def is_secret_name(self, name: str) -> bool:
        return name in self._declared or bool(redact({name: ""}, {})[name] == HIDDEN)

    def is_secret(self, name: str, written: str) -> bool:
        """Whether `name: written` in an `env` must stay out of files."""
        if any(map(self.is_secret_name, names_in(written))):
            return True
        if self.is_secret_name(name):
            return written.lower() not in _SWITCHES
        return has_credentials(expand(written, self._environ))

    def take(self, name: str, written: str, where: str) -> Secret:
        """The `Secret` for a value. An unset variable is an error only when a process starts."""
        secret = self._read(name, written, where)
        names = names_in(written)
        sources = (n for n in names if n == secret.variable or self._holds_secret(n))
        return replace(secret, sources=tuple(sources))

    def _holds_secret(self, variable: str) -> bool:
        return self.is_secret_name(variable) or has_credentials(self._environ.get(variable, ""))

    def _read(self, name: str, written: str, where: str) -> Secret:
        whole = REFERENCE.fullmatch(written)
        variable = whole["name"] if whole else self._own_variable(name, written)
        optional = whole is not None and whole["default"] == ""
        try:
            value = expand(written, self._environ)
        except UnsetError as error:
            problem = f"the variable {error.name} is not set; export it"
            return self._secret(variable, optional, None, f"{where}: {problem}")
        if not value and not optional:
            problem = f"the variable {variable} is empty; write ${{{variable}:-}} to allow that"
            return self._secret(variable, optional, None, f"{where}: {problem}")
        return self._secret(variable, optional, value)

    def _own_variable(self, name: str, written: str) -> str:
        if (name, written) not in self._own_variables:
            # The name must look like a secret's, so that another node treats it as one too.
            names: Iterator[str]
            names = chain((name, f"{name}_SECRET"), (f"{name}_{n}_SECRET" for n in count(2)))
            names = self._unused_names.setdefault(name, names)
            variable = next(n for n in names if n not in self._taken and self.is_secret_name(n))
            self._taken.add(variable)
            self._own_variables[name, written] = variable
        return self._own_variables[name, written]

    def _secret(
        self, variable: str, optional: bool, value: str | None, problem: str | None = None
    ) -> Secret:
        if value:
            self.values[variable] = value
        stored = self._declared.get(variable) or SecretKeys.model_construct()
        name, key = stored.name or DEFAULT_KUBERNETES_SECRET, stored.key or variable
        return Secret(variable, name, key, optional, value, problem)


def has_credentials(text: str) -> bool:
    """Whether it holds a URL with a password or a token."""
    return bool(redact(text, {}) != text)
