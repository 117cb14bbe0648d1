"""Compiles loops to machine code in this process, with a cache of object files on disk."""

import contextlib
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock

from lzapp.kernels.compiler import codegen
from lzapp.kernels.compiler.ir import Loop
from lzapp.kernels.compiler.runtime import BLOCK_ROWS, get_cache_directory

MAX_CACHED_FILES = 1024
CHECKSUM_BYTES = 32  # each file starts with the SHA-256 of the rest
_GENERATOR_DIGEST = hashlib.sha256(Path(codegen.__file__).read_bytes()).hexdigest()
_addresses: dict[str, int] = {}  # by description; loops recur within and between programs
_engines: list[binding.ExecutionEngine] = []  # they hold the machine code


def compile_loops(loops: Sequence[Loop]) -> list[int]:
    """Return the address of a function `void(void **addresses, int64 rows)` for each loop."""
    keys = list(map(codegen.describe_function, loops))
    with global_compiler_lock:
        if missing := {key: x for key, x in zip(keys, loops, strict=True) if key not in _addresses}:
            engine = _create_engine(missing)
            for index, key in enumerate(missing):
                _addresses[key] = engine.get_function_address(f"loop{index}")
        return [_addresses[key] for key in keys]


def _generate_module(loops: Iterable[Loop]) -> str:
    lines, all_declarations = [], set()
    for index, (body, declarations) in enumerate(map(codegen.generate_function, loops)):
        header = f"define void @loop{index}(ptr %addresses, i64 %rows) nounwind {{"
        lines += [header, body, "ret void", "}"]
        all_declarations |= declarations
    return "\n".join([*sorted(all_declarations), *lines])


def _create_engine(loops: dict[str, Loop]) -> binding.ExecutionEngine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple = binding.get_process_triple()
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    machine = binding.Target.from_triple(triple).create_target_machine(*processor, opt=1, jit=True)
    compiler = binding.llvm_version_info, _GENERATOR_DIGEST, BLOCK_ROWS
    key = hashlib.sha256(f"{compiler}{triple}{processor}{[*loops]}".encode())
    directory = get_cache_directory()
    path = directory and directory / f"loops-{key.hexdigest()[:32]}.o"
    object_code = path and _read_cached(path)
    if not object_code:
        module = binding.parse_assembly(_generate_module(loops.values()), binding.create_context())
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()  # LLVM aborts the process on invalid IR
        object_code = machine.emit_object(module)
        if path:
            _write_cached(path, object_code)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    _engines.append(engine)
    return engine


def _read_cached(path: Path) -> bytes | None:
    """Return the object code in `path`, or None if the file is missing or incomplete."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, object_code = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
    return object_code if hashlib.sha256(object_code).digest() == checksum else None


def _write_cached(path: Path, object_code: bytes) -> None:
    """Write `path` if possible, and delete the oldest files beyond `MAX_CACHED_FILES`."""
    with contextlib.suppress(OSError):
        path.write_bytes(hashlib.sha256(object_code).digest() + object_code)
        paths = sorted(path.parent.glob("loops-*.o"), key=lambda x: x.stat().st_mtime)
        for oldest in paths[:-MAX_CACHED_FILES]:
            oldest.unlink()
