"""What mpiexec and srun tell a process through its environment, and what their users should be told."""

import contextlib
import importlib
import os
import platform
from typing import Any

# The first that is set counts. mpiexec may run inside a step of Slurm, and with -pmi-port gives only a host's ranks.
SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_NUM_TASKS")
SIZE_UNTOLD = ("PMIX_RANK", "PMI_PORT")  # only MPI can say how many ranks there are


def _stated_size() -> int | None:
    in_a_shell = "SLURM_PTY_PORT" in os.environ  # `srun --pty` starts one process, however many tasks it was given
    names = SIZE_VARIABLES[:-1] if in_a_shell else SIZE_VARIABLES
    return next((int(os.environ[name]) for name in names if os.environ.get(name)), None)


def load_mpi() -> Any:
    """mpi4py's MPI if other processes may have been launched together with this one, and otherwise None."""
    launched = _stated_size() or 1
    if launched == 1 and os.environ.keys().isdisjoint(SIZE_UNTOLD):
        return None
    apart = ". For separate runs, put `env -u SLURM_STEP_NUM_TASKS` before the command" * (
        SIZE_VARIABLES[-1] in os.environ
    )
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"this process was started by mpiexec or srun, but mpi4py did not load ({error}), so each process would "
            f'train alone; pip install "tinygrad-gpt[mpi]", or run without the launcher{apart}'
        ) from None
    if (size := mpi.COMM_WORLD.Get_size()) < launched:
        raise ImportError(
            f"{launched} processes were started, but mpi4py sees {size}, so each would train alone; launch with the "
            f"mpiexec of the MPI library that mpi4py uses, or with srun --mpi=pmix or --mpi=pmi2{apart}"
        )
    return mpi


def launch_notes(cores_in_use: set[int]) -> list[str]:
    """`cores_in_use` are those of all ranks on this host together."""
    if os.name != "posix" or (_stated_size() is None and os.environ.keys().isdisjoint(SIZE_UNTOLD)):
        return []
    found = [f"Ctrl-C may end the job unsaved. To stop and save, run on {platform.node()}: kill -USR1 {os.getpid()}"]
    with contextlib.suppress(AttributeError, OSError):  # only Linux tells
        if len(cores_in_use) < len(launchers_cores := os.sched_getaffinity(os.getppid())):
            found.append(
                f"The launcher lets this host's ranks use {len(cores_in_use)} of its {len(launchers_cores)} cores. "
                "To use more, add --bind-to none to mpiexec, or --cpus-per-task to srun."
            )
    return found
