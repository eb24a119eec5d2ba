"""Run the GPU tests and benchmarks from a checkout, with nothing installed and no network.

The parts run in the order below, each in its own process, and one that fails does not stop the rest.
This file needs only the standard library, so that it can say what else is missing.
"""

import argparse
import importlib.machinery
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# By the name that is imported. The server, grammars, PDFs and video need more, and no part uses them.
PACKAGES = {
    **{name: name for name in ("torch", "triton", "numpy", "msgspec", "cachetools", "httpx", "huggingface_hub")},
    **{name: name for name in ("jinja2", "rich", "safetensors", "tiktoken", "tokenizers")},
    "PIL": "pillow",
}
TEST_PACKAGES = {"pytest": "pytest", "transformers": "transformers"}
_GRACE_SECONDS = 20  # for a part that was interrupted to write its summary
# Asking Triton for its target builds its launcher, which tries the compiler, the headers and the driver's library.
_PROBE = """
import json, sys, torch, triton
found = {"software": f"PyTorch {torch.__version__}, Triton {triton.__version__}", "device": "no GPU", "gib": 0}
if sys.argv[1] == "cuda":
    torch.cuda.is_available() or sys.exit(f"a GPU: PyTorch {torch.__version__} sees no CUDA device")
    triton.runtime.driver.active.get_current_target()
    found |= {"device": torch.cuda.get_device_name(), "gib": torch.cuda.mem_get_info()[0] >> 30}
print(json.dumps(found))
"""


class Tests(NamedTuple):
    about: str
    arguments: str  # pytest's
    chosen: str = ""  # as for -k
    sample: str = ""  # what a rehearsal runs of those
    gib: int = 4  # of the GPU for one process: most of the time goes to compiling, so several share it


class Benchmark(NamedTuple):
    about: str


_CUDA, _SIZES = "tests/gpu/test_cuda.py", "tests/gpu/test_real_sizes.py"
_WHOLE = [f"tests/gpu/test_{name}.py" for name in ("engine", "self_check", "tower_graphs")]
# These pretend to have a GPU, and learn nothing from a real one.
_STAND_INS = [f"tests/gpu/test_{name}.py" for name in ("compile", "devices", "static_decode")]
_KERNELS = " --ignore ".join(["tests/gpu", _CUDA, _SIZES, *_WHOLE, *_STAND_INS])

PARTS: dict[str, Tests | Benchmark] = {
    "engine": Tests(
        "tiny Pixtral and SmolVLM against transformers, and graphs against eager steps",
        _CUDA,
        "not family and not quantized",
        "(idefics3 and (triton-float16 or 1-1-1)) or (pixtral and reference) or graphs",
    ),
    "pixtral-bf16": Benchmark("Pixtral-12B: one stream, prefill, and requests a second at three image sizes"),
    "kernels": Tests(
        "each kernel against the reference",
        _KERNELS,
        sample="test_norm or test_elementwise or test_delta_rule or test_lookup or (a_norm_rounds and not 70)",
    ),
    "pixtral-fp8": Benchmark("the same in FP8, and as a multiple of bfloat16"),
    "sizes": Tests(
        "each kernel, and two layers of Pixtral-12B in each format, at their real sizes",
        _SIZES,
        "not family",
        "(37 and (rms or elementwise)) or own_state[3] or offsets or (pixtral and (bf16 or fp8 or gptq))",
        gib=24,
    ),
    "qwen": Tests(
        "tiny Qwen models and LightOnOCR against transformers",
        _CUDA,
        "family and not gemma and not quantized",
        "reference or (graphs and qwen3_5)",
    ),
    "gemma": Tests(
        "tiny Gemma models against transformers", _CUDA, "family and gemma and not quantized", "reference or bfloat16"
    ),
    "quantized": Tests("tiny models in 4 and 8 bits", _CUDA, "quantized", "lighton_ocr or (awq and not bfloat16)"),
    "family-sizes": Tests(
        "a few layers of each family at a published size", _SIZES, "family", "Qwen3-VL-8B or E4B or gemma-3", gib=24
    ),
    "start-up": Tests(
        "the check at start-up and its replacements, experts, and the tower's graphs",
        " ".join(_WHOLE),
        sample="(faulty_product and compile) or fp8_mixtral or any_number_of_tiles",
    ),
    "operations": Benchmark("each kernel against PyTorch and the device's limits"),
    "tower": Benchmark("Pixtral's tower against the device's limits"),
    "qwen3-vl": Benchmark("Qwen3-VL-8B"),
    "pixtral-awq": Benchmark("Pixtral-12B as an AWQ checkpoint"),
    "qwen3.5": Benchmark("Qwen3.5-9B"),
    "gemma4": Benchmark("gemma-4-E4B"),
    "qwen3-vl-experts": Benchmark("Qwen3-VL-30B-A3B in FP8"),
    "gemma3": Benchmark("gemma-3-12b"),
    "lighton-ocr": Benchmark("LightOnOCR-2-1B"),
    "qwen2.5-vl": Benchmark("Qwen2.5-VL-7B"),
    "qwen2-vl": Benchmark("Qwen2-VL-7B"),
    "qwen3.5-experts": Benchmark("Qwen3.5-35B-A3B as an AWQ checkpoint"),
    "gemma4-experts": Benchmark("gemma-4-26B-A4B"),
    "pixtral-nvfp4": Benchmark("Pixtral-12B as an NVFP4 checkpoint"),
    "pixtral-int4": Benchmark("Pixtral-12B with --quantization int4"),
}
GROUPS = {"tests": Tests, "benchmarks": Benchmark}


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:18}{type(part).__name__.lower():11}{part.about}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"parts:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="a part, `tests` or `benchmarks`; all by default")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels to use for this run; nothing stays installed")
    parser.add_argument("--out", type=Path, help="where results go (default: build/gpu, or build/gpu-rehearsal)")
    parser.add_argument("--minutes", type=float, default=9, help="stop a part after this long (default: 9)")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU: a sample of each part, at tiny sizes")
    parser.add_argument("-k", metavar="EXPRESSION", help="as in pytest; it replaces a rehearsal's sample")
    args = parser.parse_args()
    if unknown := set(args.parts) - {*PARTS, *GROUPS}:
        parser.error(f"no such part: {min(unknown)}; choose from {', '.join([*GROUPS, *PARTS])}")
    if not 0 < args.minutes < 10**6:
        parser.error("--minutes must be a positive number")
    if args.wheels and not any(args.wheels.glob("*.whl")):
        parser.error(f"there are no wheels in {args.wheels}")
    kinds = tuple(GROUPS[name] for name in args.parts or GROUPS if name in GROUPS)
    args.parts = [name for name, part in PARTS.items() if name in args.parts or isinstance(part, kinds)]
    args.out = (args.out or ROOT / "build" / ("gpu-rehearsal" if args.rehearse else "gpu")).resolve()
    return args


def unpack(wheels: Path, folder: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target", folder]
    done = subprocess.run([*command, *wheels.glob("*.whl")], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"pip cannot unpack the wheels in {wheels}: {done.stderr.strip()}")
    sys.path.insert(0, folder)
    importlib.invalidate_caches()


def has(module: str) -> bool:
    return importlib.machinery.PathFinder.find_spec(module) is not None


def missing_packages(parts: list[str]) -> list[str]:
    needed = PACKAGES | (TEST_PACKAGES if any(isinstance(PARTS[name], Tests) for name in parts) else {})
    if not (names := " ".join(package for module, package in needed.items() if not has(module))):
        return []
    platforms = " ".join(f"--platform manylinux{tag}_{platform.machine()}" for tag in ("2014", "_2_28"))
    version = sysconfig.get_python_version()
    return [
        f"Python packages: {names}\n"
        "  Install them, or fill a folder on a connected machine, copy it here and add `--wheels wheels`:\n"
        f"  pip download -d wheels --only-binary :all: --python-version {version} {platforms} {names}"
    ]


def missing_tools() -> list[str]:
    """What Triton builds its launcher with."""
    missing, compilers = [], [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        missing.append(f"a C compiler: {' or '.join(compilers)} is not on the PATH; install one, or name it in CC")
    if not (header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")).exists():
        missing.append(f"Python's headers: there is no {header}; on Debian and Ubuntu they are in python3-dev")
    return missing


def inspect_machine(args: argparse.Namespace, environment: dict[str, str]) -> dict:
    """The device and the versions. Exits with all that is missing."""
    missing, found = missing_packages(args.parts) + ([] if args.rehearse else missing_tools()), {}
    if has("torch") and has("triton"):
        command = [sys.executable, "-c", _PROBE, "cpu" if args.rehearse else "cuda"]
        probe = subprocess.run(command, capture_output=True, text=True, env=environment)
        cause = probe.stderr.strip().rpartition("\n")[2]
        if not probe.returncode:
            found = json.loads(probe.stdout.splitlines()[-1])
        elif cause.startswith("a GPU"):
            missing.append(f"{cause}; `--rehearse` runs a sample without one")
        else:
            missing.append(f"a PyTorch and a Triton that start: {cause}")
    if missing:
        sys.exit("\n- ".join([f"Missing, for {sys.executable}:", *missing]))
    return found


def command_of(name: str, args: argparse.Namespace, gpu_gib: int) -> list[str]:
    if isinstance(part := PARTS[name], Benchmark):
        return ["-m", "benchmarks.gpu_bench", name, "--out", str(args.out), *["--smoke"] * args.rehearse]
    filters = [part.chosen, args.k or (part.sample if args.rehearse else "")]
    command = ["-m", "pytest", *part.arguments.split(), "-m", "", "-k", " and ".join(f"({k})" for k in filters if k)]
    command += ["-v", "-rsfE", "--tb=short", "-p", "tests.support.failures_at_once"]
    command += ["-p", "pytest_timeout"] * has("pytest_timeout")
    workers = min(8, len(os.sched_getaffinity(0)) // 2, gpu_gib // part.gib)
    return command + (["-p", "xdist.plugin", "-n", str(workers)] if workers > 1 and has("xdist") else [])


def run(command: list[str], environment: dict[str, str], log: Path, seconds: float) -> tuple[str, str]:
    """Show the output and store it, line by line. Returns the outcome and the last line."""
    process = subprocess.Popen(
        [sys.executable, *command],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # so that its own children can be stopped with it
    )
    last = ""

    def copy() -> None:
        nonlocal last
        with log.open("w", buffering=1) as file:
            for line in process.stdout:
                file.write(line)
                print(line, end="", flush=True)
                last = line.strip("= \n") or last

    copier = threading.Thread(target=copy, daemon=True)
    copier.start()
    try:
        outcome = f"FAILED with status {status}" if (status := process.wait(seconds)) else "ok"
    except subprocess.TimeoutExpired:
        outcome = "OUT OF TIME"
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        copier.join(_GRACE_SECONDS)
    return outcome, last


def main() -> None:
    args = parse_arguments()
    for stop in (signal.SIGINT, signal.SIGTERM):  # exit in order, so that the running part is stopped too
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as unpacked:
        if args.wheels:
            unpack(args.wheels, unpacked)
        paths = os.pathsep.join(filter(None, [str(ROOT), unpacked, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        environment["PYTHONFAULTHANDLER"] = "1"  # a crash in native code then leaves a traceback
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a shared machine has many, and some change a run
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"} if args.rehearse else {}
        machine = inspect_machine(args, environment)
        args.out.mkdir(parents=True, exist_ok=True)

        def note(line: str) -> None:
            print(line, flush=True)
            with (args.out / "summary.txt").open("a") as summary:
                print(line, file=summary)

        title = f"{time.strftime('%F %R')}, {machine['device']}, Python {platform.python_version()}"
        note(f"{'REHEARSAL, ' * args.rehearse}{title}, {machine['software']}")
        failed = []
        for name in args.parts:
            note(f"{name}: started")
            start, command = time.monotonic(), command_of(name, args, machine["gib"])
            # Tests share the cores, so their threads must not spin while they wait.
            own = {"OMP_WAIT_POLICY": "passive"} if (is_tests := isinstance(PARTS[name], Tests)) else {}
            outcome, last = run(command, own | environment, args.out / f"{name}.log", 60 * args.minutes)
            counts = f" ({last})" if last and is_tests else ""
            note(f"{name}: {outcome} after {time.monotonic() - start:.0f} s{counts}")
            failed += [name] * (outcome != "ok")
    print(f"The results are in {args.out}")
    sys.exit(f"Failed or out of time: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
