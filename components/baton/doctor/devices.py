"""The GPUs, and the engines that can run."""

from collections import Counter
from collections.abc import Iterator, Sequence

from baton.doctor.findings import Finding, failure, note, ok, warning
from baton.doctor.libraries import Libraries
from baton.settings.engine_choice import Installation

INSTALL_TRTLLM = "pip install 'baton-llm[trtllm]', or use the image of launch/Dockerfile"


def check_gpus(listed: Sequence[str], libraries: Libraries, needed_by: str | None) -> Finding:
    """`listed` are those of `nvidia-smi` or CUDA_VISIBLE_DEVICES, which `baton up` hands out."""
    if libraries.gpus:
        kinds = Counter(f"{gpu.name} ({gpu.total_bytes / 2**30:.0f} GiB)" for gpu in libraries.gpus)
        text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
        text += f", with CUDA {libraries.cuda}"
        if len(listed) == len(libraries.gpus):
            return ok("gpus", text)
        fix = "name the GPUs to use in CUDA_VISIBLE_DEVICES"
        return warning("gpus", f"{text}, but `baton up` would hand out {len(listed)}", fix)
    if not listed and not needed_by:
        return ok("gpus", "none, so the built-in engine runs on the CPU")
    if not listed:
        fix = "see that `nvidia-smi` lists one and CUDA_VISIBLE_DEVICES allows it, or ask for none"
        return failure("gpus", f"there is no GPU, and {needed_by} needs one", fix)
    text = f"PyTorch cannot use the GPU {', '.join(listed)}"
    if "torch" in libraries.problems:
        text, fix = f"{text}: it does not import", "see the fix above"
    elif libraries.cuda is None:
        text, fix = f"{text}: it is no CUDA build", "install a CUDA build of torch"
    else:
        text += f": {libraries.cuda_problem or 'CUDA finds no device'}"
        fix = f"install a driver for CUDA {libraries.cuda}, or a build of torch for this driver"
    if needed_by:
        return failure("gpus", f"{text}, and {needed_by} needs one", fix)
    return warning("gpus", text, fix)


def check_engines(libraries: Libraries, trtllm: Installation) -> Iterator[Finding]:
    """Whether a graph can do with these is for its plan to say."""
    if not libraries.problems.keys() & {"torch", "triton"}:
        yield ok("engines", f"built-in, on {'a GPU' if libraries.gpus else 'the CPU'}")
    if trtllm.problem == "is not installed":
        yield note("engines", "TensorRT-LLM is not installed")
    elif trtllm.problem:
        yield warning("engines", f"TensorRT-LLM {trtllm.problem}", INSTALL_TRTLLM)
    elif trtllm.gpus:
        yield ok("engines", f"TensorRT-LLM {trtllm.version}, which `--engine auto` takes")
    else:
        yield note("engines", f"TensorRT-LLM {trtllm.version} is installed, but sees no GPU")
