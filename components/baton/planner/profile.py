"""A model on a device: the file of `baton bench engine --json`, or one that comes with Baton."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from baton.bench.engine.results import FORMAT, SHARE_FORMAT, DecodeStep, PromptStep, Share
from baton.bench.report.files import VERSION
from baton.contract import EngineInfo
from baton.errors import BatonError
from baton.planner.step_times import StepTimes, padded_rows
from baton.settings.schema.suggestions import suggestion
from baton.settings.schema.yaml_file import read_text

_SHIPPED = Path(__file__).with_name("profiles")
VALUE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}
# A tile of queries reads its keys one after another, which sets the least time of a chunk with too
# few tiles to fill a GPU. This is fitted to an H200, with heads of 128 values.
_SECONDS_PER_KEY_VALUE = 44e-9 / 128


@dataclass(frozen=True)
class Profile:
    description: str
    engine: EngineInfo
    times: StepTimes  # of one rank, without collectives
    size: int  # the ranks of a worker
    share: Share | None  # at sizes above 1
    flags: dict[str, str]  # those of a worker that it was measured with

    @property
    def overlaps(self) -> bool:
        """Whether the engine schedules a step while the one before it runs."""
        return self.engine.device != "cpu"

    @property
    def head_bytes_per_token(self) -> int:
        """The KV cache of one head."""
        layout = self.engine.layout
        return 2 * layout.layers * layout.head_dim * VALUE_BYTES[layout.dtype]


class _Header(msgspec.Struct):
    format: str
    version: int


class _Hardware(msgspec.Struct):
    cpu: str
    gpus: list[str]


class _Settings(msgspec.Struct):
    steps: int
    model: str | None
    shape: str | None
    dtype: str | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    numerics: str | None = None


class _File(msgspec.Struct):
    hardware: _Hardware
    settings: _Settings
    threads: int
    engine: EngineInfo
    decode: list[DecodeStep]
    prompt_steps: list[PromptStep] = []
    tensor_parallel_size: int = 1
    share: Share | None = None


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.json"))


def find_profile(name: str) -> Path:
    if Path(name).exists():
        return Path(name)
    if name in (names := shipped_names()):
        return _SHIPPED / f"{name}.json"
    raise BatonError(
        f"{name} is neither a file from `baton bench engine --json` nor one of "
        f"{', '.join(names)}{suggestion(name, names)}"
    )


def read_profile(path: Path) -> Profile:
    text = read_text(path)
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format not in (FORMAT, SHARE_FORMAT) or header.version != VERSION:
            raise ValueError(f"it is {header.format}, version {header.version}")
        file = msgspec.json.decode(text, type=_File)
    except (msgspec.DecodeError, ValueError) as error:
        raise BatonError(f"{path} is not from `baton bench engine --json`: {error}") from None
    decode = [step for step in file.decode if step.sampling == "greedy"]
    if problem := _problem(file, decode):
        raise BatonError(f"{path} {problem}")
    engine, layout = file.engine, file.engine.layout
    on_gpu = engine.device != "cpu"
    times = StepTimes(
        decode,
        file.settings.steps,
        file.prompt_steps,
        engine.max_num_tokens,
        padded=on_gpu,
        per_earlier_key=_SECONDS_PER_KEY_VALUE * layout.head_dim * layout.layers if on_gpu else 0,
    )
    device = f"{file.threads} of the cores of {file.hardware.cpu}"
    if on_gpu:
        device = file.hardware.gpus[0].partition(",")[0] if file.hardware.gpus else engine.device
    flags = {
        name.replace("_", "-"): value
        for name in ("dtype", "quantization", "kv_cache_dtype", "numerics")
        if (value := getattr(file.settings, name)) not in (None, "auto")
    }
    kind = layout.dtype + (" with FP8 weights" if "quantization" in flags else "")
    kind += ", fast numerics," if flags.get("numerics") == "fast" else ""
    description = f"{file.settings.shape or file.settings.model} in {kind} on {device}"
    return Profile(description, engine, times, file.tensor_parallel_size, file.share, flags)


def read_models(paths: Sequence[Path]) -> list[list[Profile]]:
    """The profiles of each model, in rising size."""
    models: dict[str, dict[int, tuple[Path, Profile]]] = {}
    for path in paths:
        profile = read_profile(path)
        sizes = models.setdefault(profile.description, {})
        for other_path, other in sizes.values():
            if _cache_shape(other) != _cache_shape(profile):
                raise BatonError(f"{other_path} and {path} name one model, but its caches differ")
        if profile.size in sizes:
            raise BatonError(
                f"{sizes[profile.size][0]} and {path} are both of size {profile.size}; give one"
            )
        sizes[profile.size] = path, profile
    return [[sizes[size][1] for size in sorted(sizes)] for sizes in models.values()]


def _cache_shape(profile: Profile) -> tuple[int, ...]:
    layout = profile.engine.layout
    return layout.layers, layout.kv_heads, layout.head_dim, layout.block_size


def _problem(file: _File, decode: list[DecodeStep]) -> str | None:
    engine, again = file.engine, "; run `baton bench engine` again, to its end, with"
    sizes = [engine.num_blocks or 0, engine.layout.block_size, engine.max_num_tokens]
    sizes += [engine.max_batch_size, *(step.batch for step in decode)]
    sizes += [step.tokens for step in file.prompt_steps]
    sizes += [file.tensor_parallel_size, engine.layout.kv_heads]
    if share := file.share:
        sizes += [share.layers, share.hidden_size, share.vocab_size]
    elif file.tensor_parallel_size > 1:
        return f"is of size {file.tensor_parallel_size}, but has no `share`"
    if min(sizes) < 1 or any(step.ms <= 0 for step in decode + list(file.prompt_steps)):
        return "has a size or a time that is not above 0"
    if unknown := {step.sampling for step in file.decode} - {"greedy", "top-p"}:
        return f"has decode steps with the unknown sampling {min(unknown)!r}"
    for dtype in (engine.layout.dtype, *([share.dtype] if share else [])):
        if dtype not in VALUE_BYTES:
            return f"has the unknown dtype {dtype!r}"
    contexts = Counter(batch for batch, _ in {(step.batch, step.context) for step in decode})
    if len(contexts) < 2 or max(contexts.values()) < 2:
        return f"has too few decode steps{again} two or more values of --batch and of --context"
    alone = {step.tokens for step in file.prompt_steps if not step.streams}
    whole = {tokens for tokens in alone if tokens <= engine.max_num_tokens}
    if len(alone) < 3 or len(whole if engine.device == "cpu" else set(map(padded_rows, whole))) < 2:
        return f"has too few prompt steps{again} the default --chunk"
    return None
