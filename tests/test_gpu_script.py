"""scripts/gpu.py on a Python that has no packages. It needs no GPU."""

import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

from benchmarks import gpu_bench

SCRIPT = Path(__file__).parents[1] / "scripts/gpu.py"


def bare(*arguments, **environment):
    command, environment = [sys.executable, "-E", "-S", SCRIPT, *arguments], os.environ | environment
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_all_that_is_missing_is_named_with_its_remedy():
    done = bare("engine", CC="no-such-compiler")
    [download] = [line.split() for line in done.stderr.splitlines() if "pip download" in line]
    assert done.returncode == 1
    assert {"torch", "triton", "msgspec", "cachetools", "pillow", "transformers", "pytest"} < set(download)
    assert "--wheels" in done.stderr and "a C compiler: no-such-compiler" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_wheel_supplies_a_package_and_benchmarks_need_no_pytest(tmp_path):
    with zipfile.ZipFile(tmp_path / "msgspec-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("msgspec.py", "")
        wheel.writestr("msgspec-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: msgspec\nVersion: 1\n")
        wheel.writestr("msgspec-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("msgspec-1.dist-info/RECORD", "")
    message = bare("benchmarks", "--wheels", tmp_path).stderr
    assert "cachetools" in message and "msgspec" not in message and "pytest" not in message


def test_bad_arguments_are_refused(tmp_path):
    assert "no such part: engin; choose from tests, benchmarks, engine" in bare("engin").stderr
    assert f"no wheels in {tmp_path}" in bare("--wheels", tmp_path).stderr


def test_every_benchmark_is_a_part():
    script = runpy.run_path(str(SCRIPT))
    assert {name for name, part in script["PARTS"].items() if type(part) is script["Benchmark"]} == set(gpu_bench.PARTS)


def test_a_part_that_runs_out_of_time_keeps_its_output(tmp_path):
    run, log = runpy.run_path(str(SCRIPT))["run"], tmp_path / "part.log"
    outcome, _ = run(["-S", "-u", "-c", "import time; print('so far'); time.sleep(60)"], dict(os.environ), log, 1)
    assert outcome == "OUT OF TIME" and log.read_text().startswith("so far\n")
