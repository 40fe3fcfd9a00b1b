"""The arena that large results come from."""

import numpy as np
from hypothesis import given

from tests.strategies import seeds
from tinygrad_gpt import Tensor
from tinygrad_gpt.kernels.cpu import arena as memory
from tinygrad_gpt.kernels.cpu.arena import CHUNK_BYTES, FLOAT32, Arena
from tinygrad_gpt.models import GPT2


def address(array):
    return array.ctypes.data


def take(arena, count):
    return arena.empty((count,), FLOAT32, 4 * count)


def held(arena):
    return sum(chunk.size for chunk in arena.chunks)


def test_memory_is_reused_only_when_no_view_of_it_is_left():
    arena = Arena()
    first = take(arena, 90_000)
    start, view = address(first), first[5:].reshape(5, -1).T
    del first
    second = take(arena, 90_000)
    assert address(second) != start
    del view
    assert address(take(arena, 90_000)) == start


@given(seeds)
def test_arrays_never_overlap_and_all_gaps_close(seed):
    rng, arena, alive = np.random.default_rng(seed), Arena(), {}
    for number in range(300):
        alive[number] = take(arena, int(rng.integers(1, 30_000)))
        alive[number].fill(number)
        if rng.random() < 0.45:
            del alive[rng.choice(list(alive))]
    assert all((array == number).all() for number, array in alive.items())
    alive.clear()
    arena._join_free_blocks()
    assert [chunk.is_idle() for chunk in arena.chunks] == [True]


def test_a_one_off_gives_its_memory_back_and_a_loop_keeps_it(monkeypatch):
    arena, kept = Arena(), []
    for _ in range(3):
        arrays = [take(arena, 1 << 20) for _ in range(40)]
        peak = held(arena)
        del arrays
        kept.append(held(arena))
    assert kept[0] <= 2 * CHUNK_BYTES < peak and kept[1:] == [peak, peak]
    monkeypatch.setattr(memory, "IDLE_SECONDS", 0)
    take(arena, 1 << 20)
    assert held(arena) == arena.chunks[0].size


def test_a_long_chain_of_ops_gives_its_memory_back(monkeypatch):
    monkeypatch.setattr(memory, "shared_arena", arena := Arena())
    x = y = Tensor(np.ones(1 << 14, np.float32), requires_grad=True)
    for _ in range(2000):
        y = y.tanh()
    assert held(arena) > 2000 << 16
    y.sum().backward()
    assert held(arena) <= 3 * CHUNK_BYTES and x.grad is not None


def test_batches_sorted_by_length_take_no_more_than_the_longest_alone(monkeypatch):
    def peak(lengths):
        monkeypatch.setattr(memory, "shared_arena", arena := Arena())
        monkeypatch.setattr(memory, "CHUNK_BYTES", 1 << 21)
        model, most = GPT2.from_preset("mini", num_layers=1, max_seq_len=512), 0
        for length in lengths:
            loss = model.loss(*[np.zeros((2, length), int)] * 2)
            most = max(most, held(arena))
            loss.backward()
            model.zero_grad()
            most = max(most, held(arena))
        return most

    assert peak([*range(16, 513, 31)] * 2) <= 1.3 * peak([512] * 3)
