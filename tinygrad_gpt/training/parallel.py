"""Data parallelism over MPI. Every rank holds the whole model and takes its share of each batch."""

import contextlib
import functools
import importlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt import backend
from tinygrad_gpt.backend import Array, DeviceError, array_module, device_of, host, nccl
from tinygrad_gpt.tensor import Tensor
from tinygrad_gpt.tensor.pending import computed
from tinygrad_gpt.tensor.tensor import gradient
from tinygrad_gpt.training.mpi import launch_notes, load_mpi

Result = TypeVar("Result")
MESSAGE_BYTES = 1 << 30  # MPI counts in 32 bits
# A GPU wants few messages. On a CPU, copying any but small gradients into a bucket costs more than a message does.
BUCKET_VALUES = {"cuda": 1 << 23, "cpu": 1 << 14}


class World:
    """One process on its own, and the interface of several."""

    rank, size, ranks_on_host = 0, 1, 1
    notes: Sequence[str] = ()  # for the user, about the way that it was launched

    def share(self, rows: range) -> range:
        """This rank's part. Parts differ by at most one row."""
        return rows[len(rows) * self.rank // self.size : len(rows) * (self.rank + 1) // self.size]

    def from_first(self, work: Callable[[], Result]) -> Result:
        """Rank 0 alone does the work, and all get its result, which must fit in JSON."""
        result: Result = self.gather(work() if self.rank == 0 else None)[0]
        return result

    def sum(self, values: Sequence[float]) -> NDArray[np.float64]:
        return np.array(self.gather([float(value) for value in values])).sum(axis=0)  # type: ignore[no-any-return]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must fit in JSON."""
        return [value]

    def sum_gradients(self, parameters: Sequence[Tensor], loss: Array) -> Array:
        """Add up the ranks' gradients in place. Gives the sum of their losses."""
        return loss

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        pass

    def use_device(self, device: str) -> str | None:
        """Claim a card, if it is a GPU. Gives a warning, if there is one."""
        return None

    def check_shared(self, folder: Path) -> None:
        """Raise unless every rank sees what rank 0 writes there."""

    def fail(self) -> None:
        """This rank is going down: see that the others do not wait for it."""


class MPIWorld(World):
    def __init__(self, mpi: Any) -> None:
        self.mpi, self.everyone = mpi, mpi.COMM_WORLD
        self.rank, self.size = self.everyone.Get_rank(), self.everyone.Get_size()
        self.neighbours = self.everyone.Split_type(mpi.COMM_TYPE_SHARED)
        self.ranks_on_host = self.neighbours.Get_size()
        backend.use_gpu(
            self.neighbours.Get_rank()
        )  # now, or choosing the device would open the first card in every rank
        self.nccl: nccl.Communicator | None = None
        self.notes = launch_notes(set().union(*self.neighbours.allgather(host.allowed_cores())))
        self._share_cores()

    def _share_cores(self) -> None:
        """A launcher may have bound each rank to cores of its own, or left them all on the same ones."""
        cores = host.allowed_cores()
        sharers = {rank: its for rank, its in enumerate(self.neighbours.allgather(cores)) if not cores.isdisjoint(its)}
        each = len(cores) // len(sharers)
        os.environ.setdefault("OMP_NUM_THREADS", str(host.within_quota(max(1, each), self.ranks_on_host)))
        host.thread_count.cache_clear()
        # Ranks wait for each other in every step, so two that land on one core take turns instead of working at once.
        alike = all(its == cores for its in sharers.values())
        if alike and host.thread_count() <= each and hasattr(os, "sched_setaffinity"):
            first = each * list(sharers).index(self.neighbours.Get_rank())
            os.sched_setaffinity(0, sorted(cores)[first : first + each])

    def gather(self, value: Any) -> list[Any]:
        return [json.loads(text) for text in self.everyone.allgather(json.dumps(value))]

    def sum_gradients(self, parameters: Sequence[Tensor], loss: Array) -> Array:
        # A parameter that this rank's rows did not use must still take part, if another rank's did.
        self._sum_in_place(users := np.array([gradient(parameter) is not None for parameter in parameters], float))
        xp, nodes = array_module(loss), [p.node for p, used in zip(parameters, users, strict=True) if used and p.node]
        for node in nodes:
            node.grad, node.owns_grad = xp.zeros(node.shape, node.dtype) if node.grad is None else node.grad, True
        loss = xp.array(loss)
        arrays: list[Array] = [*(computed(node.grad, to_write=True, briefly=True) for node in nodes), loss]
        arrays.sort(key=lambda array: array.size)  # so that the small ones meet
        for bucket in _buckets(arrays, BUCKET_VALUES[device_of(loss)]):
            if len(bucket) == 1 and bucket[0].dtype == loss.dtype and bucket[0].flags.c_contiguous:
                self._sum_in_place(bucket[0].reshape(-1))
                continue
            flat, start = xp.concatenate([array.reshape(-1).astype(loss.dtype, copy=False) for array in bucket]), 0
            self._sum_in_place(flat)
            for array in bucket:
                array[...] = flat[start : start + array.size].reshape(array.shape)
                start += array.size
        return loss

    def _sum_in_place(self, flat: Array) -> None:
        if device_of(flat) == "cpu":
            for part in _messages(flat):
                self.everyone.Allreduce(self.mpi.IN_PLACE, part)
        elif self.nccl is not None:
            self.nccl.sum(flat)
        else:
            self._sum_in_place(on_host := backend.to_numpy(flat))
            flat[...] = backend.to_device(on_host, device_of(flat))

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            values = tensor.numpy()
            for part in _messages(values.reshape(-1).view(np.uint8)):
                self.everyone.Bcast(part)
            tensor.assign(values)

    def use_device(self, device: str) -> str | None:
        if device != "cuda":
            return None
        cards = self.neighbours.allgather(backend.device_module(device).cuda.Device().pci_bus_id)
        try:
            group, problem = nccl.unique_id(), None if len(set(cards)) == len(cards) else "ranks share a GPU"
        except DeviceError as error:
            problem = str(error)
        if problem := next(filter(None, self.everyone.allgather(problem)), None):
            return f"Gradients go through the host, which is slower than NCCL: {problem}."
        self.nccl = nccl.Communicator(self.size, self.everyone.bcast(group), self.rank)
        return None

    def check_shared(self, folder: Path) -> None:
        with contextlib.ExitStack() as stack:
            probe = self.from_first(lambda: stack.enter_context(TemporaryDirectory(dir=folder, prefix=".probe-")))
            sees = self.everyone.allgather((folder / Path(probe).name).exists())
        if self.rank == 0 and not all(sees):
            raise FileNotFoundError(
                f"rank {sees.index(False)} does not see the folder {folder} that rank 0 writes to; put --out and the "
                "data on a file system that all machines share, under the same path"
            )
        self.everyone.Barrier()  # or another rank would end the job first, with a less helpful error

    def fail(self) -> None:
        importlib.import_module("mpi4py.run").set_abort_status(1)  # at exit, once the error has been printed


def _messages(flat: Array) -> list[Array]:
    length = MESSAGE_BYTES // flat.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]


def _buckets(arrays: Sequence[Array], limit: int) -> Iterator[list[Array]]:
    bucket: list[Array] = []
    size = 0
    for array in arrays:
        if bucket and size + array.size > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append(array)
        size += array.size
    yield bucket


@functools.cache
def join_world() -> World:
    """The processes that were launched together with this one. MPI is loaded only if there are any."""
    if (mpi := load_mpi()) is not None and mpi.COMM_WORLD.Get_size() > 1:
        return MPIWorld(mpi)
    world = World()
    world.notes = launch_notes(host.allowed_cores())
    return world
