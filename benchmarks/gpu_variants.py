"""Catch Triton launches before they reach a driver, and compile them for a GPU that need not be present."""

import hashlib
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from functools import cache
from pathlib import Path
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import JITFunction, create_function_from_signature

from vlm.kernels.triton.target import Target

_USAGE_FILE = f"usage-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:16]}.json"


@dataclass(frozen=True)
class Usage:
    registers: int
    spilled_bytes: int  # for each thread
    shared_bytes: int
    tensor_columns: int  # of Blackwell's tensor memory
    fault: str | None  # a known way in which the assembler goes wrong


@dataclass(frozen=True)
class Variant:
    """Equal to another if Triton would run one binary for both."""

    target: Target
    name: str
    key: str
    source: ASTSource = field(compare=False)
    options: dict = field(compare=False)

    def describe(self) -> str:
        names = self.source.fn.arg_names
        constants = {names[path[0]]: value for path, value in self.source.constants.items() if value is not None}
        tuning = {"warps": self.options["num_warps"], "stages": self.options["num_stages"]}
        return " ".join(f"{name}={value}" for name, value in (constants | tuning).items() if value is not False)

    def compile(self) -> Usage:
        kernel = triton.compile(self.source, target=_gpu(self.target), options=self.options)
        # Reading a binary is slow too, so the result is kept beside it.
        cached = get_cache_manager(kernel.hash)
        if path := cached.get_file(_USAGE_FILE):
            return Usage(*json.loads(Path(path).read_text()))
        read = _nvidia_usage if self.target.backend == "cuda" else _amd_usage
        columns = getattr(kernel.metadata, "tmem_size", None) or 0
        usage = Usage(*read(kernel.asm), kernel.metadata.shared, columns, _hopper_fault(kernel.asm))
        cached.put(json.dumps(astuple(usage)), _USAGE_FILE, binary=False)
        return usage


@contextmanager
def intercepted(target: Target) -> Iterator[list[Variant]]:
    """Launches inside do nothing but join the list, specialised by Triton's own binder."""
    launches: list[Variant] = []
    backend = _backend(target)

    def run(kernel: JITFunction, *args, grid, warmup, **kwargs) -> None:
        bound, specialization, options = _binder(kernel, target)(*args, **kwargs)
        key = f"{specialization} {options}"
        options, signature, constants, attributes = kernel._pack_args(backend, kwargs, bound, specialization, options)
        source = ASTSource(kernel, signature, constants, attributes)
        launches.append(Variant(target, name_of(kernel), key, source, options.__dict__))

    with patch.object(JITFunction, "run", run):
        yield launches


def name_of(kernel: JITFunction) -> str:
    return f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}"


def _gpu(target: Target) -> GPUTarget:
    return GPUTarget(target.backend, target.arch, target.warp_size)


@cache
def _backend(target: Target):
    return make_backend(_gpu(target))


@cache
def _binder(kernel: JITFunction, target: Target):
    return create_function_from_signature(kernel.signature, kernel.params, _backend(target))


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _hopper_fault(asm: dict) -> str | None:
    if "wgmma" not in (ptx := asm.get("ptx", "")):
        return None
    # ptxas before 13.3 reuses a product's input registers after any wait, even one that leaves it in flight.
    if re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", ptx) and re.search(r"wgmma\.wait_group\S* [1-9]", ptx):
        return "may overwrite registers that a product is still reading"
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(asm["cubin"])
        code = _tool(triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name)
    # The upper word of a narrow tile's descriptor is one of these plus zero. ptxas 12.8 can add a stray register.
    for addition in re.finditer(r"UIADD3\.X UR\d+, (UR\d+), -0x(?:3ffffff0|7fffffe0),", code):
        writes = re.findall(rf"(\S+) {addition[1]}, (\w+)", code[: addition.start()])
        if writes[-1:] != [("UMOV", "URZ")]:
            return "gives a product a wrong address in shared memory"
    return None


def _tool(*command: object) -> str:
    done = subprocess.run([str(part) for part in command], check=True, capture_output=True, text=True)
    return done.stdout + done.stderr


def _nvidia_usage(asm: dict) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as folder:
        cubin, ptx = Path(folder, "kernel.cubin"), Path(folder, "kernel.ptx")
        cubin.write_bytes(asm["cubin"])
        report = _tool(triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin)
        registers = _number(r"REG:(\d+)", report)
        # Spills live on the stack, so most kernels need no second run of ptxas.
        if not _number(r"STACK:(\d+)", report):
            return registers, 0
        ptx.write_text(asm["ptx"])
        arch = re.findall(r"\.target (\w+)", asm["ptx"])[0]
        log = _tool(get_ptxas(_number(r"\d+", arch)).path, "-v", f"--gpu-name={arch}", ptx, "-o", cubin)
        return registers, _number(r"(\d+) bytes spill stores", log)


def _amd_usage(asm: dict) -> tuple[int, int]:
    """Scalar registers spill to lanes of vector ones, not to memory, so they do not count."""
    return _number(r"\.vgpr_count:\s+(\d+)", asm["amdgcn"]), 4 * _number(r"\.vgpr_spill_count:\s+(\d+)", asm["amdgcn"])
