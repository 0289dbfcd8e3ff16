"""Run as a child: load the native libraries, and report what PyTorch sees."""

import importlib
import warnings

import msgspec

from baton.doctor.child import answer, describe_error, run_as_child


class Gpu(msgspec.Struct, frozen=True):
    name: str
    total_bytes: int


class Libraries(msgspec.Struct, frozen=True):
    problems: dict[str, str] = {}  # by the module that does not import
    cuda: str | None = None  # the version that PyTorch was built for
    cuda_problem: str = ""
    gpus: tuple[Gpu, ...] = ()


def _import_problems(*modules: str) -> dict[str, str]:
    problems = {}
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:  # a broken installation fails in many ways
            problems[module] = describe_error(error)
    return problems


def _inspect() -> Libraries:
    problems = _import_problems("torch", "nixl", "dynamo._core")
    if "torch" in problems:
        return Libraries(problems)
    torch = importlib.import_module("torch")  # by name, since `baton doctor` imports this module
    with warnings.catch_warnings(record=True) as caught:  # how PyTorch tells of an old driver
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = [torch.cuda.get_device_properties(index) for index in range(count)]
    return Libraries(
        problems | (_import_problems("triton") if devices else {}),
        torch.version.cuda,
        " ".join(str(caught[0].message).split()) if caught else "",
        tuple(Gpu(device.name, device.total_memory) for device in devices),
    )


if __name__ == "__main__":
    run_as_child(lambda: answer(_inspect()))
