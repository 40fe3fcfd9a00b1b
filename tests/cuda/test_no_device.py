"""Real CuPy with its driver stubbed out: types, compilation, memory, launches and waits. See no_device/."""

import importlib.util
import platform
import shutil
import subprocess
import sys

import pytest

from tests.cuda.real_libraries import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "check",
    ["op_table,replays,scalars,memory_of_arrays", "steps,short_of_memory,decoding,timed_parts", "turing,on_a_t4"],
)
def test_on_real_cupy(check):
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("nm"):
        pytest.skip("the stub needs Linux on x86-64, with binutils")
    if not importlib.util.find_spec("cupy_backends"):
        pytest.skip("needs CuPy: pip install '.[cuda-checks]'")
    command = [sys.executable, "-m", "tests.cuda.no_device.checks", check]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=1200)
    assert done.returncode == 0 and done.stdout.endswith("0 failed\n"), done.stdout + done.stderr
