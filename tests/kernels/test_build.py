"""What other compilers make of the library. An old one must cost speed, and not the install."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="uses the tools of x86 Linux"
)


def run(*command, **options):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def configure(folder, flags):
    """CMake's messages, and the instruction sets that it would build."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    output = run("cmake", "-S", ROOT, "-B", folder, env=os.environ | {"CXX": "g++", "CXXFLAGS": flags})
    return output, {path.stem.removeprefix("vlm_") for path in folder.glob("CMakeFiles/vlm_*.dir")} - {"resize"}


def test_a_compiler_that_is_too_old_builds_nothing_and_warns(tmp_path):
    output, isas = configure(tmp_path, "-U__GNUC__ -D__GNUC__=10")
    assert "slower PyTorch kernels" in " ".join(output.split())
    assert not isas


@pytest.mark.parametrize(
    ("extensions", "more"), [("", set()), ("+avx_vnni+amx_tile", {"avx_vnni", "avx512_vnni", "avx512_bf16", "amx"})]
)
def test_the_assembler_decides_whether_dot_products_are_built(tmp_path, extensions, more):
    _, isas = configure(tmp_path, f"-Wa,-march=corei7+avx512f{extensions}")
    assert isas == {"portable", "avx2", "avx512"} | more


@pytest.mark.parametrize("compiler", ["g++-11", "clang++-14"])
def test_each_compiler_accepts_the_headers_and_uses_real_tiles(compiler):
    flags = "-std=c++20 -O1 -march=sapphirerapids -DVLM_LANES=16 -DVLM_REGISTERS=32 -DVLM_BFLOAT16_DOT -DVLM_AMX"
    source = '#include "panels.h"\nvoid multiply() { vlm::multiply_tiles<vlm::Int8x4, 0, 4, 6>(); }'
    assert "tdpbsud" in run(compiler, *flags.split(), "-I", ROOT / "csrc", "-S", "-o-", "-xc++", "-", input=source)
