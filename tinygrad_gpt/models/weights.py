"""Reading and writing safetensors files."""

import json
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.backend import as_dtype
from tinygrad_gpt.text.sources import SHARD_INDEX, WEIGHTS, check_name, weight_files

DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
DTYPES |= {f"{sign[0].upper()}{bits}": f"{sign}{bits}" for sign in ("int", "uint") for bits in (8, 16, 32, 64)}
Arrays = dict[str, NDArray[Any]]
STRIP_ROWS = 32  # a transpose is several times faster in strips that fit the cache


class _Entry(NamedTuple):
    file: BufferedReader
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class StoredWeights:
    """The tensors of a model folder, in one file or in shards. Opening it reads only their names and shapes.

    The files stay open, so that a run which saves over them meanwhile cannot mix two checkpoints.
    """

    def __init__(self, folder: Path, names: Sequence[str] | None = None) -> None:
        check_name(folder)
        opened, self._reading = ExitStack(), threading.Lock()
        weakref.finalize(self, opened.close)
        self.metadata: dict[str, str] = {}
        self._entries: dict[str, _Entry] = {}
        for path in _files(folder, names or weight_files(folder)):
            self._read_header(path, opened.enter_context(path.open("rb")))
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}

    def _read_header(self, path: Path, file: BufferedReader) -> None:
        import safetensors

        try:
            safetensors.safe_open(path, "numpy")  # checks that the tensors fill the file, end to end
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged or cut short ({error}); fetch or save it again") from None
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        self.metadata |= header.pop("__metadata__", None) or {}
        for name, entry in header.items():
            if (code := entry["dtype"]) not in DTYPES:
                raise ValueError(f"{name} in {path} has dtype {code}; save the model in float32, float16 or bfloat16")
            offset = file.tell() + entry["data_offsets"][0]
            self._entries[name] = _Entry(file, offset, as_dtype(DTYPES[code]), tuple(entry["shape"]))

    def dtype(self, name: str) -> np.dtype[Any]:
        return self._entries[name].dtype

    def read(self, name: str, transposed: bool = False) -> NDArray[Any]:
        """Threads may call it at once. safetensors' own reader would hold the mapped file beside each copy."""
        file, offset, dtype, shape = self._entries[name]
        stored = np.empty(shape, dtype)
        with self._reading:
            file.seek(offset)
            file.readinto(stored.reshape(-1).view(np.uint8).data)
        if not transposed:
            return stored
        array = np.empty(shape[::-1], dtype)
        for top in range(0, shape[0], STRIP_ROWS):
            array[:, top : top + STRIP_ROWS] = stored[top : top + STRIP_ROWS].T
        return array


def _files(folder: Path, names: Sequence[str]) -> list[Path]:
    paths = [folder / name for name in names]
    for path in (path for path in paths if not path.is_file()):
        if path.name != WEIGHTS and (folder / SHARD_INDEX).is_file():
            raise FileNotFoundError(f"{folder} lacks the shard {path.name}, which its index lists; fetch it again")
        pickled = next(folder.glob("pytorch_model*.bin" if path.name == WEIGHTS else f"{path.stem}.bin"), None)
        found = f"only {pickled.name}, a pickle, which could run code when read" if pickled else f"no {path.name}"
        raise FileNotFoundError(f"{folder} has {found}; convert it with transformers' save_pretrained()")
    return paths


def write_weights(arrays: Arrays, path: Path, **metadata: str) -> None:
    import safetensors.numpy

    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}  # it would scramble a view
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave a file that only its owner can read
    try:
        safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt", **metadata})
    except safetensors.SafetensorError as error:
        raise OSError(f"could not write {path}: {error}") from None
    path.chmod(mode)
