"""Merges a worker's flags, its engine file and its overrides, under TensorRT-LLM's names."""

import dataclasses
import math
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Any

from baton.errors import BatonError
from baton.settings.engine_args import entries, keywords, legacy_names
from baton.settings.engine_args.entries import Entry
from baton.settings.schema.setting import settings_of
from baton.settings.schema.values import shown
from baton.settings.schema.yaml_file import MAX_DEPTH, parse_yaml, read_scalar, read_yaml
from baton.settings.worker import WorkerSettings

# The settings that an engine file can overrule, each with its name there.
TRTLLM_NAMES = {
    "model": "model",
    "tokenizer": "tokenizer",
    "revision": "revision",
    "trust_remote_code": "trust_remote_code",
    "dtype": "dtype",
    "load_format": "load_format",
    "guided_decoding_backend": "guided_decoding_backend",
    "max_batch_size": "max_batch_size",
    "max_num_tokens": "max_num_tokens",
    "max_seq_len": "max_seq_len",
    "max_beam_width": "max_beam_width",
    "kv_block_size": "kv_cache_config.tokens_per_block",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "enable_prefix_caching": "kv_cache_config.enable_block_reuse",
    "enable_chunked_prefill": "enable_chunked_prefill",
    "tensor_parallel_size": "tensor_parallel_size",
    "pipeline_parallel_size": "pipeline_parallel_size",
    "expert_parallel_size": "moe_expert_parallel_size",
    "enable_attention_dp": "enable_attention_dp",
    "gpus_per_node": "gpus_per_node",
}
_BY_ENGINE_KEY = {
    TRTLLM_NAMES[setting.name]: setting
    for setting in settings_of(WorkerSettings)
    if setting.name in TRTLLM_NAMES
}
# Flags whose engine arguments count in tokens, in milliseconds and in bytes for each rank.
OTHER_UNITS = {
    "num_kv_blocks": "kv_cache_config.max_tokens",
    "kv_transfer_timeout_seconds": "cache_transceiver_config.kv_transfer_timeout_ms",
    "host_cache_gb": "kv_cache_config.host_cache_size",
}
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")
# Early engine files named the model themselves. The folder, where one is given, wins.
_LEGACY_MODEL_KEYS = ("model_name", "model_path")


@dataclass(frozen=True)
class MergedArgs:
    """`settings` agree with `args`: where a file overrules a flag, they hold the file's value."""

    settings: WorkerSettings
    args: dict[str, Any]
    written: tuple[Entry, ...]  # what the file and the overrides said, lowest precedence first
    notices: tuple[str, ...]
    fields_set: Set[str]  # the settings that the user gave as flags or variables

    @property
    def num_ranks(self) -> int:
        return math.prod(self.get(key) or 1 for key in _PARALLEL_SIZES)

    def is_given(self, key: str) -> bool:
        """Whether the user set this engine argument in any way."""
        flagged = key in _BY_ENGINE_KEY and _BY_ENGINE_KEY[key].name in self.fields_set
        return flagged or any(entry.key == key for entry in self.written)

    def get(self, key: str) -> Any:
        return entries.get(self.args, key)

    def where(self, key: str) -> str:
        """Where the user set this engine argument, for a message."""
        for entry in reversed(self.written):
            if f"{entry.key}.".startswith(f"{key}."):
                return f"{entry.places[key.count('.')]}: {key}"
        return _BY_ENGINE_KEY[key].flag if key in _BY_ENGINE_KEY else key


def merge(settings: WorkerSettings, fields_set: Set[str], valid: keywords.Keywords) -> MergedArgs:
    written: list[Entry] = []
    notices: list[str] = []
    for source in _sources(settings):
        settings = _with_legacy_model(settings, source, notices)
        source = [entry for entry in source if entry.key not in _LEGACY_MODEL_KEYS]
        source, renamed = legacy_names.translate(source, valid)
        written = _drop_nulled_sections(written, source)
        written += [_check_range(keywords.check(entry, valid)) for entry in source]
        notices += renamed
    args = _from_flags(settings)
    entries.apply(args, written)
    merged = MergedArgs(settings, args, tuple(written), (), fields_set)
    final = dataclasses.replace(
        settings, **_settings_from_args(merged) | _settings_in_other_units(merged)
    )
    notices += _overruled_flags(merged, final)
    return MergedArgs(final, args, merged.written, tuple(notices), fields_set)


def _sources(settings: WorkerSettings) -> Iterator[list[Entry]]:
    """The engine file, the overrides and the dotted flags, lowest precedence first."""
    if path := settings.extra_engine_args:
        yield list(entries.flatten(read_yaml(path), str(path)))
    yield list(entries.flatten(settings.override_engine_args or {}, "--override-engine-args"))
    yield [entry for key, text in settings.trtllm for entry in _dotted_flag(key, text)]
    if settings.enforce_eager:  # last, since any other key of that section would turn graphs on
        yield list(entries.flatten({"cuda_graph_config": None}, "--enforce-eager"))


def _dotted_flag(key: str, text: str) -> Iterator[Entry]:
    flag, path = f"--trtllm.{key}", tuple(key.split("."))
    if not all(path):
        raise BatonError(f"{flag}: expected --trtllm.section.key VALUE")
    if len(path) > MAX_DEPTH:
        raise BatonError(f"{flag}: nested more than {MAX_DEPTH} levels deep")
    if text.startswith(("[", "{")):
        value = parse_yaml(f"value: {text}", flag)["value"]
    else:
        value = None if text.lower() == "none" else read_scalar(text)
    places = (flag,) * len(path)
    if isinstance(value, dict) and value:
        yield from entries.flatten(value, flag, path, places)
    else:
        yield Entry(path, value, places, text)


def _with_legacy_model(
    settings: WorkerSettings, source: list[Entry], notices: list[str]
) -> WorkerSettings:
    """`model_name` and `model_path` count only if `--model` is not given."""
    found = {
        entry.key: entry for entry in source if entry.key in _LEGACY_MODEL_KEYS and entry.value
    }
    if not found:
        return settings
    model = found.get("model_path") or found["model_name"]
    if settings.model:
        notices += [f"{entry.where} is left out: --model is given" for entry in found.values()]
        return settings
    notices.append(f"{model.where} is an older name, now --model")
    name = settings.served_model_name or found.get("model_name", model).spelling
    return dataclasses.replace(settings, model=model.spelling, served_model_name=name)


def _drop_nulled_sections(written: list[Entry], source: list[Entry]) -> list[Entry]:
    """A section that is set to null loses the keys that earlier sources gave it."""
    nulled = {tuple(entry.key.split(".")) for entry in source if entry.value is None}
    depths = set(map(len, nulled))

    def is_nulled(keys: tuple[str, ...]) -> bool:
        return any(keys[:depth] in nulled for depth in depths if depth < len(keys))

    return [entry for entry in written if not is_nulled(tuple(entry.key.split(".")))]


def _check_range(entry: Entry) -> Entry:
    setting = _BY_ENGINE_KEY.get(entry.key)
    if setting and setting.limits and isinstance(entry.value, int | float):
        setting.convert(entry.value, entry.where)
    return entry


def _from_flags(settings: WorkerSettings) -> dict[str, Any]:
    args: dict[str, Any] = {}
    for key, setting in _BY_ENGINE_KEY.items():
        if (value := getattr(settings, setting.name)) is not None:
            entries.put(args, tuple(key.split(".")), value)
    return args


def _settings_from_args(merged: MergedArgs) -> dict[str, Any]:
    return {
        setting.name: setting.default if merged.get(key) is None else merged.get(key)
        for key, setting in _BY_ENGINE_KEY.items()
    }


def _settings_in_other_units(merged: MergedArgs) -> dict[str, Any]:
    final: dict[str, Any] = {}
    block_size = merged.get("kv_cache_config.tokens_per_block")
    if tokens := _at_least(merged, OTHER_UNITS["num_kv_blocks"], block_size):
        final["num_kv_blocks"] = tokens // block_size
    if milliseconds := _at_least(merged, OTHER_UNITS["kv_transfer_timeout_seconds"], 1):
        final["kv_transfer_timeout_seconds"] = milliseconds / 1000
    if merged.is_given(key := OTHER_UNITS["host_cache_gb"]):
        final["host_cache_gb"] = (_at_least(merged, key, 0) or 0) * merged.num_ranks / 2**30
    return final


def _at_least(merged: MergedArgs, key: str, minimum: int) -> int | None:
    value: int | None = merged.get(key)
    if value is not None and value < minimum:
        raise BatonError(f"{merged.where(key)}: must be at least {minimum}, got {value}")
    return value


def _overruled_flags(merged: MergedArgs, final: WorkerSettings) -> Iterator[str]:
    for setting in settings_of(WorkerSettings):
        key = TRTLLM_NAMES.get(setting.name) or OTHER_UNITS.get(setting.name)
        given = getattr(merged.settings, setting.name)
        if key and setting.name in merged.fields_set and given != getattr(final, setting.name):
            value = shown(merged.get(key))
            yield f"{merged.where(key)} is {value}, and overrules {setting.flag} {given}"
