"""Every kernel compiles for each GPU, within its shared memory, without spills, and in few variants."""

import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--quick"], pytest.param([], marks=pytest.mark.families)], ids=["quick", "all"])
def test_every_kernel_compiles_ahead_of_time(pytestconfig, flags):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.gpu_compile", *flags]
    done = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
