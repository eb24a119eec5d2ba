"""Compile every Triton kernel ahead of time, at real shapes and with no GPU, and report what each one uses.

python -m benchmarks.gpu_compile [pattern for cases' names] [--target sm_90 ...] [--quick] [--cautious]

It uses the Triton that Python finds first. An interrupted run resumes from Triton's cache.
"""

import argparse
import importlib
import multiprocessing
import os
import pkgutil
import re
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch
import triton
from triton.runtime.jit import JITFunction

import vlm.kernels.triton
from benchmarks.gpu_cases import CASES, FOUR_BIT_FORMS, Case
from benchmarks.gpu_variants import Usage, Variant, intercepted, name_of
from vlm.kernels.triton.kernels import TritonKernels
from vlm.kernels.triton.target import A100, B200, H100, L40S, MI300X, RTX5090

TARGETS = {"sm_80": A100, "sm_89": L40S, "sm_90": H100, "sm_100": B200, "sm_120": RTX5090, "gfx942": MI300X}
QUICK_TARGETS = ["sm_80", "sm_90", "gfx942"]
TENSOR_COLUMNS = 512
# Triton specialises on an integer that is 1 or a multiple of 16, so the second sizes are mostly neither.
SIZES = [2**power for power in range(15)]
OTHER_SIZES = [3, 7, 15, 17, 24, 33, 48, 65, 100, 129, 255, 257, 500, 1000, 1201, 3000, 4097, 9999]
MOST_VARIANTS = 12  # of one kernel in one case
# The 4-bit cases take as long as all others. Of them, `--quick` compiles only these, each at one size.
FOUR_BIT_SAMPLE = {
    ("sm_80", "linear fp4"): 128,
    ("sm_90", "linear normal4"): 1,
    ("sm_90", "experts int4-ordered"): 1,
    ("gfx942", "lookup normal4"): 1,
}

_variants: dict[Variant, str] = {}  # each with the first case to launch it; global, for forked workers to inherit


def trace(case: Case, kernels: TritonKernels, sizes: list[int]) -> dict[Variant, int]:
    """The variants that a case launches, each with the first size that does."""
    found: dict[Variant, int] = {}
    for size in (size for size in sizes if size <= case.largest):
        with intercepted(kernels.target) as launches:
            case.prepare(kernels, size)()
        for variant in launches:
            found.setdefault(variant, size)
    return found


def collect(name: str, label: str, quick: bool) -> list[str]:
    """Add a case's variants to those that will be compiled, and return its problems."""
    kernels, both = TritonKernels(torch.device("meta"), torch.bfloat16, TARGETS[label]), (SIZES, OTHER_SIZES)
    if quick and name.endswith(tuple(FOUR_BIT_FORMS)):
        both = [FOUR_BIT_SAMPLE[label, name]] if (label, name) in FOUR_BIT_SAMPLE else [], []
    try:
        found, others = (trace(CASES[name], kernels, sizes) for sizes in both)
    except Exception:
        return [traceback.format_exc(limit=-4)]
    for variant, size in found.items():
        repeated = any((variant.name, variant.target) == (other.name, other.target) for other in _variants)
        if not (quick and repeated and label != "sm_90"):
            _variants.setdefault(variant, f"{name} @{size}")
    counts = Counter(variant.name for variant in found)
    late = {variant.name: (variant, size) for variant, size in others.items() if variant not in found}
    return [f"{kernel} has {count} variants" for kernel, count in counts.items() if count > MOST_VARIANTS] + [
        f"size {size} recompiles {variant.name} ({variant.describe()})" for variant, size in late.values()
    ]


def jit_functions() -> list[JITFunction]:
    package = vlm.kernels.triton
    modules = [
        importlib.import_module(info.name) for info in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    ]
    values = (value for module in modules for value in vars(module).values())
    return [value for value in values if isinstance(value, JITFunction) and value.__module__.startswith("vlm.")]


def entry_kernels() -> set[str]:
    """Every `@triton.jit` function that no other one refers to."""
    kernels = jit_functions()
    called = {name for kernel in kernels for name in re.findall(r"(\w+)[(,)]", kernel.src.partition("(")[2])}
    return {name_of(kernel) for kernel in kernels if kernel.__name__ not in called}


def _compile(index: int) -> Usage | str:
    try:
        return list(_variants)[index].compile()
    except Exception as error:
        causes = [error]
        while causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        return "\n".join(f"{type(cause).__name__}: {str(cause)[-700:]}" for cause in causes[-2:])


def compile_all(jobs: int) -> list[str]:
    """Print a row for each variant and for each target, and return the problems."""
    labels = {target: label for label, target in TARGETS.items()}
    problems, usages = [], {}
    print(f"{'target':7}{'kernel':36}{'regs':>5}{'spill':>6}{'shared':>8}  first case @size: constants")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        results = (pool.map if jobs > 1 else map)(_compile, range(len(_variants)))
        for (variant, case), usage in zip(_variants.items(), results, strict=True):
            label = labels[variant.target]
            where = f"{label} {case}: {variant.name}"
            if isinstance(usage, str):
                problems.append(f"{where} does not compile\n{usage}")
                continue
            usages.setdefault(label, []).append(usage)
            numbers = f"{usage.registers:5}{usage.spilled_bytes:6}{usage.shared_bytes:8}"
            print(f"{label:7}{variant.name:36}{numbers}  {case}: {variant.describe()}", flush=True)
            if usage.shared_bytes > variant.target.shared_bytes:
                problems.append(f"{where} needs {usage.shared_bytes} shared bytes of {variant.target.shared_bytes}")
            if usage.tensor_columns > TENSOR_COLUMNS:
                problems.append(f"{where} needs {usage.tensor_columns} columns of tensor memory")
            if usage.spilled_bytes:
                problems.append(f"{where} spills {usage.spilled_bytes} bytes")
            if usage.fault:
                problems.append(f"{where} {usage.fault}")
    for label, used in usages.items():
        print(
            f"Triton {triton.__version__}, {label}: {len(used)} variants, "
            f"{sum(usage.spilled_bytes > 0 for usage in used)} with spills, "
            f"at most {max(usage.registers for usage in used)} registers and "
            f"{max(usage.shared_bytes for usage in used)} of {TARGETS[label].shared_bytes} shared bytes"
        )
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help=f"of: {', '.join(CASES)}")
    parser.add_argument("--target", nargs="+", choices=TARGETS)
    parser.add_argument("--jobs", type=int, default=min(8, len(os.sched_getaffinity(0))))
    parser.add_argument("--quick", action="store_true", help="a sample for sm_90, and each kernel once for two more")
    parser.add_argument("--cautious", action="store_true", help="the smaller tiles that follow a failed self-check")
    args = parser.parse_args()
    if os.environ.get("TRITON_INTERPRET") == "1":
        parser.error("unset TRITON_INTERPRET: the interpreter compiles nothing")
    for kernel in jit_functions():  # the line is in the cache's key, so any edit above a kernel would compile it again
        kernel.starting_line_number = 1
    if args.cautious:
        TARGETS.update({label: replace(target, cautious=True) for label, target in TARGETS.items()})
    labels = args.target or (QUICK_TARGETS if args.quick else list(TARGETS))
    start, names = time.perf_counter(), [name for name in CASES if re.search(args.filter, name)]
    problems = [
        f"{label} {name}: {problem}"
        for label in labels
        for name in names
        for problem in collect(name, label, args.quick)
    ]
    if not _variants:
        problems.append("no kernel was launched")
    # Some kernels serve only some devices.
    if not args.filter and not args.target:
        problems += [f"no case launches {name}" for name in sorted(entry_kernels() - {v.name for v in _variants})]
    traced = time.perf_counter()
    problems += compile_all(args.jobs)
    print(f"traced in {traced - start:.0f} s, compiled in {time.perf_counter() - traced:.0f} s")
    for problem in problems:
        print(f"FAILED {problem}")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
