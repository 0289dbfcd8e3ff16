"""Turns a kernel's LLVM source into machine code, and keeps that on disk for the next start."""

import contextlib
import hashlib
import os
import stat
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from baton.engines.builtin.kernels.cpu.target import TARGET

_SPEED_LEVEL = 1
_NO_CACHE = (OSError, RuntimeError)  # a home that is full, read-only or unknown costs a compile
_DIGEST_BYTES = hashlib.sha256().digest_size

binding.initialize_native_target()
binding.initialize_native_asmprinter()


def load(source: str) -> Any:
    """The object that owns the code, and gives the addresses of its functions."""
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(TARGET.cpu, jit=True)
    key = f"{llvmlite.__version__} {machine.triple} {TARGET.cpu} {_SPEED_LEVEL} {source}"
    name = hashlib.sha256(key.encode()).hexdigest()
    if (code := _read(name)) is None:
        code = _compile(source, machine)
        _write(name, code)
    owner = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    owner.add_object_file(binding.ObjectFileRef.from_data(code))
    owner.finalize_object()
    return owner


def _compile(source: str, machine: Any) -> bytes:
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=_SPEED_LEVEL)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    code: bytes = machine.emit_object(module)
    return code


def _cache_folder() -> Path:
    """It must be this user's alone, since what it holds is run."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "baton/kernels")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"others can write to {folder}")
    return folder


def _read(name: str) -> bytes | None:
    """None unless the file is whole, which a crash of the host can prevent."""
    with contextlib.suppress(*_NO_CACHE):
        content = (_cache_folder() / name).read_bytes()
        digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest == hashlib.sha256(code).digest():
            return code
    return None


def _write(name: str, code: bytes) -> None:
    with contextlib.suppress(*_NO_CACHE):
        (_cache_folder() / name).write_bytes(hashlib.sha256(code).digest() + code)
