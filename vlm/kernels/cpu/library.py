"""Finding, choosing and calling the compiled libraries, of which there is one for each instruction set."""

import ctypes
import logging
import os
import sys
from collections.abc import Sequence
from ctypes import Structure, c_char_p, c_int64, c_void_p
from enum import IntFlag, auto
from functools import cache
from pathlib import Path

import torch

from vlm.errors import ConfigError


class Feature(IntFlag):
    """The bits of `vlm_cpu_features`."""

    AVX2 = auto()
    AVX512 = auto()
    AVX_VNNI = auto()
    AVX512_VNNI = auto()
    AVX512_BF16 = auto()
    AMD = auto()
    AMX = auto()
    NEON_DOT = auto()


# Best first, each with what it needs. Only test builds have the emulated ones.
_ISAS = {
    "amx": Feature.AVX2 | Feature.AVX512 | Feature.AVX512_VNNI | Feature.AVX512_BF16 | Feature.AMX,
    "avx512_bf16": Feature.AVX2 | Feature.AVX512 | Feature.AVX512_VNNI | Feature.AVX512_BF16,
    "avx512_vnni": Feature.AVX2 | Feature.AVX512 | Feature.AVX512_VNNI,
    "avx512": Feature.AVX2 | Feature.AVX512,
    "avx_vnni": Feature.AVX2 | Feature.AVX_VNNI,
    "avx2": Feature.AVX2,
    "neon_dot": Feature.NEON_DOT,
    "portable": Feature(0),
    "amx_emulated": Feature.AVX2,
    "bf16_emulated": Feature.AVX2,
}


class Library:
    """The loaded library of one instruction set."""

    def __init__(self, isa: str) -> None:
        path = _built()[isa]
        if not _starts(path):
            raise ConfigError(f"the {isa} kernels cannot run in this process")
        native = ctypes.CDLL(str(path))
        native.vlm_run.argtypes = [c_void_p, c_int64, c_void_p, c_int64]
        native.vlm_run.restype = c_char_p
        native.vlm_release_workspace.argtypes = [c_int64]
        self.lanes: int = native.vlm_lanes()
        self.has_bfloat16_dot = "bf16" in isa or "amx" in isa
        self.native = native
        self._run = native.vlm_run
        self._parallel = _torch_openmp()

    @property
    def threads(self) -> int:
        return 1 if self._parallel is None else torch.get_num_threads()

    def run(self, program: "Program") -> None:
        """Run operations in one parallel region, without the GIL."""
        if error := self._run(program.addresses, len(program.addresses), self._parallel, self.threads):
            raise IndexError(error.decode())


class Program:
    """Operations, in the form that the library takes."""

    def __init__(self, ops: Sequence[Structure]) -> None:
        self._ops = ops
        self.addresses = (c_void_p * len(ops))(*map(ctypes.addressof, ops))


def available_isas() -> list[str]:
    """The instruction sets that were built and that this CPU runs, best first."""
    built = _built()
    if "portable" not in built:
        return []
    features = _features(built["portable"])
    isas = [isa for isa in built if _ISAS[isa] in features and ("amx" not in isa or _starts(built[isa]))]
    # Intel's BF16 dot products do no more in a cycle than its float32 multiply-adds.
    return sorted(isas, key=lambda isa: isa == "avx512_bf16" and Feature.AMD not in features)


def choose_isa() -> str | None:
    """The instruction set that `VLM_CPU_ISA` names, or else the best. None if no library was built."""
    available = available_isas()
    wanted = os.environ.get("VLM_CPU_ISA")
    if wanted and wanted not in available:
        choices = ", ".join(available) or "none, as the native library was not built"
        raise ConfigError(f"VLM_CPU_ISA is {wanted!r}, but the instruction sets available here are: {choices}")
    return wanted or next(iter(available), None)


def _features(portable: Path) -> Feature:
    return Feature(ctypes.CDLL(str(portable)).vlm_cpu_features())


@cache
def _starts(library: Path) -> bool:
    """Ask the kernel for AMX, if the library uses it, and check its products against those of vector instructions."""
    works = bool(ctypes.CDLL(str(library)).vlm_start())
    if not works:
        logging.getLogger("vlm").warning("Not using AMX: the system refuses it, or its results are wrong.")
    return works


def _built() -> dict[str, Path]:
    override = os.environ.get("VLM_CPU_LIBRARY_DIR")
    # An editable install spreads the package over two folders.
    folders = [override] if override else sys.modules[__name__.rpartition(".")[0]].__path__
    paths = ((isa, Path(folder, f"libvlm_{isa}.so").absolute()) for isa in _ISAS for folder in folders)
    return {isa: path for isa, path in paths if path.is_file()}


@cache
def _torch_openmp() -> c_void_p | None:
    """The entry to torch's own thread pool. Linking a runtime could load a second pool, to spin against the first."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if parallel is None else ctypes.cast(parallel, c_void_p)
