"""Which processes an apply keeps, replaces, adds and removes, and that in words. Pure."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from baton.graph.apply.messages import Replica
from baton.graph.apply.replicas import DIGEST_MARK, HAS_METRICS_PORT, MODEL_FILES, OWN_PREFILL

# Workers that differ in these cannot hand over KV cache, or would answer as another model.
_OF_THE_MODEL = (
    *("model", MODEL_FILES, "revision", "load-format", "engine", "dtype", "quantization"),
    *("kv-cache-dtype", "kv-block-size", "logits-processor", "modality", "mm-processor-kwargs"),
)
# A frontend reads these from the first worker of an endpoint, and ignores or refuses any other.
_OF_THE_ENDPOINT = (
    *("role", "max-seq-len", "tokenizer", "endpoint-types", "publish-kv-events"),
    *("custom-jinja-template", "the content of custom-jinja-template"),
    *("dyn-tool-call-parser", "dyn-reasoning-parser", "dyn-default-thinking-mode"),
    *("dyn-structural-tag", "exclude-tools-when-tool-choice-none", HAS_METRICS_PORT, OWN_PREFILL),
)
# A change in one of these goes without saying beside a change in any of the others.
_FOLLOW_FROM = {
    MODEL_FILES: ("model", "revision", "tokenizer"),
    HAS_METRICS_PORT: ("env.DYN_SYSTEM_PORT",),
    OWN_PREFILL: ("engine", "role", "max-num-tokens", "enable-chunked-prefill"),
    "namespace": (*_OF_THE_MODEL, *_OF_THE_ENDPOINT),
}
_SPLIT_ROLES = ("prefill", "decode")


@dataclass(frozen=True)
class Changes:
    """A new worker still has the name of its slot."""

    kept: list[Replica]
    old: list[Replica]
    new: list[Replica]
    reasons: dict[str, str] = field(default_factory=dict)  # why the worker of a slot is replaced

    def replacing(
        self, workers: Sequence[Replica], wanted: Iterable[Replica], why: str
    ) -> "Changes":
        """These changes, and a new worker for each of `workers`, which were kept."""
        roles = {worker.slot: worker.role for worker in workers}
        new = [replace(each, role=roles[each.slot]) for each in wanted if each.slot in roles]
        kept = [worker for worker in self.kept if worker.slot not in roles]
        reasons = self.reasons | dict.fromkeys(roles, why)
        return Changes(kept, [*self.old, *workers], [*self.new, *new], reasons)


def clashes(running: Sequence[Replica], wanted: Sequence[Replica]) -> dict[str, str]:
    """For each model whose new workers cannot share a namespace with its old ones, a reason."""
    known: dict[tuple[str, str, str], set[str | None]] = {}
    for worker in running:
        for key, value in _shared_traits(worker):
            known.setdefault(key, set()).add(value)
    return {
        worker.model: key[2]
        for worker in reversed(wanted)
        for key, value in reversed(list(_shared_traits(worker)))
        if value not in known.get(key, {value})
    }


def _shared_traits(worker: Replica) -> Iterator[tuple[tuple[str, str, str], str | None]]:
    """The narrower scopes count where a running worker, such as an encoder, has the new value."""
    every = (*_OF_THE_MODEL, *_OF_THE_ENDPOINT)
    scopes = {
        worker.namespace: _OF_THE_MODEL,
        worker.endpoint: every,
        f"{worker.endpoint} {worker.slot}": every,
    }
    for scope, names in scopes.items():
        for name in names:
            yield (worker.model, scope, name), worker.traits.get(name)


def compare(running: Sequence[Replica], wanted: Sequence[Replica], is_balanced: bool) -> Changes:
    """With a balancer, a worker's role is the balancer's choice and no difference from the file."""
    changes, by_slot = Changes([], [], []), dict[str, list[Replica]]()
    for worker in running:
        by_slot.setdefault(worker.slot, []).append(worker)
    resized = {model for model, *_ in _split_slots(running) ^ _split_slots(wanted)}
    for planned in wanted:
        present = by_slot.pop(planned.slot, [])
        if (
            is_balanced
            and present
            and planned.role in _SPLIT_ROLES
            and planned.model not in resized
        ):
            planned = replace(planned, role=present[-1].role)
        kept = next((worker for worker in present if not _difference(worker, planned)), None)
        changes.old.extend(worker for worker in present if worker is not kept)
        if kept:
            changes.kept.append(kept)
            continue
        changes.new.append(planned)
        if present:
            changes.reasons[planned.slot] = _difference(present[0], planned)
    changes.old.extend(worker for present in by_slot.values() for worker in present)
    return changes


def _split_slots(workers: Iterable[Replica]) -> set[tuple[str, str, str]]:
    """The slots that the file gives to prefill or decode."""
    slots = {(worker.model, worker.slot, worker.traits["role"]) for worker in workers}
    return {slot for slot in slots if slot[2] in _SPLIT_ROLES}


def _difference(running: Replica, planned: Replica) -> str:
    words = differences(
        running.traits | {"role": running.role}, planned.traits | {"role": planned.role}
    )
    return words or ("" if running.is_serving else "it is not serving")


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    words = []
    for name in names:
        if name in _FOLLOW_FROM and not set(names).isdisjoint(_FOLLOW_FROM[name]):
            continue
        old, new = before.get(name, "unset"), after.get(name, "unset")
        is_shown = not any(value.startswith(DIGEST_MARK) for value in (old, new))
        words.append(f"{name} {old} -> {new}" if is_shown else f"a change in {name}")
    return "; ".join(words)


def in_words(changes: Changes) -> list[str]:
    before = Counter(worker.model for worker in (*changes.kept, *changes.old))
    after = Counter(worker.model for worker in (*changes.kept, *changes.new))
    lines = [f"serve the model {model}" for model in after if model not in before]
    lines += [f"stop serving the model {model}" for model in before if model not in after]
    replaced: dict[str, list[str]] = {}
    for worker in changes.old:
        if reason := changes.reasons.get(worker.slot):
            replaced.setdefault(reason, []).append(worker.name)
    lines += [f"replace {', '.join(names)}: {reason}" for reason, names in replaced.items()]
    for verb, workers in ("add", changes.new), ("remove", changes.old):
        if names := [worker.name for worker in workers if worker.slot not in changes.reasons]:
            lines.append(f"{verb} {', '.join(names)}")
    return lines
