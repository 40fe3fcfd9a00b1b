"""What control groups and launchers say about the host, from files and variables that stand in for theirs."""

import math
import os
import sys
from types import SimpleNamespace

import pytest

from tinygrad_gpt.backend import host
from tinygrad_gpt.training import mpi

VERSION_1 = "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n0::/"
UNLIMITED = 9223372036854771712


@pytest.mark.parametrize(
    ("groups", "files", "cores", "memory"),
    [
        ("0::/job/step", {"job/step/cpu.max": "200000 100000", "job/step/memory.max": 500}, 2, 500),
        ("0::/job/step", {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000"}, 2, math.inf),
        ("0::/job/step", {"job/memory.max": 300, "job/step/memory.max": 500, "other/memory.max": 1}, 64, 300),
        ("0::/as/the/host/names/it", {"cpu.max": "300000 100000", "memory.max": "max"}, 3, math.inf),
        (VERSION_1, {"cpu/job/cpu.cfs_quota_us": 50000, "cpu/job/cpu.cfs_period_us": 100000}, 1, math.inf),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64, math.inf),
        (VERSION_1, {"memory/memory.limit_in_bytes": UNLIMITED, "memory/job/memory.limit_in_bytes": 700}, 64, 700),
    ],
)
def test_the_tightest_limit_of_the_groups_above_this_process_holds(tmp_path, monkeypatch, groups, files, cores, memory):
    def moved(path):
        return path.replace("/sys/fs/cgroup", str(tmp_path))

    for name, content in {"own": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "CPU_QUOTA", moved(host.CPU_QUOTA))
    for name in ("VERSION_1_CPU_QUOTA", "MEMORY_LIMITS"):
        monkeypatch.setattr(host, name, [moved(path) for path in getattr(host, name)])
    assert (host.within_quota(64), host.memory_limit()) == (cores, memory)


def test_tasks_of_srun_that_mpi_does_not_join_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", SimpleNamespace(COMM_WORLD=SimpleNamespace(Get_size=lambda: 1)))
    monkeypatch.setenv("SLURM_NTASKS", "4")  # as in a batch script, where one process may run alone
    assert mpi.load_mpi() is None
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(ImportError, match=r"4 processes.*sees 1.*srun --mpi=pmix"):
        mpi.load_mpi()
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    assert mpi.load_mpi() is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_ranks_that_are_bound_to_a_few_cores_get_advice(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert mpi.launch_notes({0, 1}) == []
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    assert "2 of its 16 cores. To use more, add --bind-to none" in mpi.launch_notes({0, 1})[-1]
    assert "--bind-to" not in "".join(mpi.launch_notes(set(range(16))))
