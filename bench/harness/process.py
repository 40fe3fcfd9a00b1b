"""Measuring a whole process, and failing if a kernel fell back: a figure from a fallback would mislead.

Importing this loads nothing heavy, since a child's peak memory starts from its parent's size.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from typing import NamedTuple

MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024  # the unit of ru_maxrss


class Finished(NamedTuple):
    seconds: float
    peak_mb: float
    printed: str


def run_python(*arguments: object, variables: dict[str, str] | None = None, echo: bool = False) -> Finished:
    """Exits if the child fails or one of its kernels falls back. `echo` passes its standard error on as it comes."""
    command, said, start = [sys.executable, *map(str, arguments)], "", time.perf_counter()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,  # a second pipe could fill while we read the first
        subprocess.Popen(
            command,
            env=os.environ | (variables or {}),
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process,
    ):
        for line in process.stderr or ():
            said += line
            if echo:
                sys.stderr.write(line)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status or "KernelWarning" in said:
            problem = f"status {os.waitstatus_to_exitcode(status)}" if status else "a kernel fell back"
            sys.exit(f"{'' if echo else said}{' '.join(command)}: {problem}")
        output.seek(0)
        return Finished(seconds, usage.ru_maxrss * MAXRSS_BYTES / 1e6, output.read())


def forbid_fallbacks() -> None:
    """In this process."""
    from tinygrad_gpt import KernelWarning

    warnings.simplefilter("error", KernelWarning)
