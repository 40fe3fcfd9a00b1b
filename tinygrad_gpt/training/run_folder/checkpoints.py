"""Checkpoints. Each is a model folder plus the state of the run, written aside and then renamed as a whole."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_gpt import nn, optim
from tinygrad_gpt.backend import as_dtype, is_array, to_numpy, widened
from tinygrad_gpt.models import LanguageModel, folders, rebuilding
from tinygrad_gpt.models.weights import Arrays, write_weights
from tinygrad_gpt.tensor import Tensor
from tinygrad_gpt.text import Tokenizer, writing
from tinygrad_gpt.text.parsing import read_object
from tinygrad_gpt.text.sources import WEIGHTS
from tinygrad_gpt.text.terminal import quoted

FORMAT = 1
STATE, ARRAYS = "state.json", "state.safetensors"


def why_no_model_folder(model: nn.Module) -> str | None:
    """Any Module can be checkpointed. Only some can be opened again without the code that made them."""
    if not isinstance(model, LanguageModel):
        return f"{type(model).__name__} is no LanguageModel"
    try:
        rebuilding.checked(model)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.run, self.folder = run, run / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:07}"

    def steps(self) -> list[int]:
        return sorted(int(path.name[5:]) for path in self.folder.glob("step-*") if path.name[5:].isdecimal())

    def save(
        self, model: nn.Module, tokenizer: Tokenizer, optimizers: Sequence[optim.Optimizer], progress: dict[str, Any]
    ) -> None:
        """`progress` has the step, from which follow the schedule, the place in the data and the random state."""
        weights, arrays = _learned_weights(model, optimizers), Arrays()
        with writing.replacing(self.folder) as aside:
            (path := aside / self.path(progress["step"]).name).mkdir()
            if why_no_model_folder(model):
                write_weights(weights, path / WEIGHTS)
                tokenizer.save(path)
            else:
                folders.save(model, path, tokenizer, weights)
            packed = _pack({"model": weights, "optimizers": [each.state_dict() for each in optimizers]}, "", arrays)
            write_weights(arrays, path / ARRAYS)
            (path / STATE).write_text(json.dumps({"format": FORMAT, **progress, "state": packed}), encoding="utf-8")
        self.tidy(progress)

    def tidy(self, progress: dict[str, Any]) -> None:
        """Make the run's folder the latest model and `best/` the best, and delete all other checkpoints."""
        latest, best = self.path(progress["step"]), self.path(progress["best_step"] or progress["step"])
        for checkpoint, target in [(latest, self.run)] + [(best, self.run / "best")] * bool(progress["best_step"]):
            with writing.replacing(target, stale=["config.json"]) as aside:
                for path in (path for path in checkpoint.glob("*") if path.name not in (STATE, ARRAYS)):
                    try:
                        (aside / path.name).hardlink_to(path)  # a second name takes no room
                    except OSError:  # some file systems can only copy
                        shutil.copy(path, aside / path.name)
        for path in {*self.folder.glob(".*partial*"), *map(self.path, self.steps())} - {latest, best}:
            writing.remove(path)

    def read(self, step: int) -> dict[str, Any]:
        """The `progress` that was saved, with the "model" and the "optimizers" as state dicts."""
        import safetensors.numpy

        path = self.path(step)
        try:
            progress = read_object(path / STATE)
            version = progress.pop("format")
            if version == FORMAT:
                progress |= _unpack(progress.pop("state"), safetensors.numpy.load_file(path / ARRAYS))
        except (FileNotFoundError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            remedy = f"there is no earlier one, so start a new run from its weights with --init {quoted(self.run)}"
            if any(other < step for other in self.steps()):
                remedy = "delete it to resume from the checkpoint before"
            raise ValueError(f"{path} is damaged ({error}); {remedy}") from None
        if version != FORMAT:
            raise ValueError(f"{path} is a checkpoint of format {version}, not {FORMAT}; upgrade tinygrad_gpt")
        return progress


def _learned_weights(model: nn.Module, optimizers: Sequence[optim.Optimizer]) -> Arrays:
    """In float32 if the optimizers keep master weights, since bfloat16 would round small steps away."""
    masters = {
        tensor: state["master"] for each in optimizers for tensor, state in each.state.items() if "master" in state
    }
    weights = {}
    for name, tensor in model.named_state().items():
        weights[name] = rounded = to_numpy(tensor.data)
        if masters:  # a weight that is not its master rounded has been changed since the step
            exact = to_numpy(masters.get(tensor, rounded))
            weights[name] = widened(np.where(exact.astype(rounded.dtype) == rounded, exact, rounded))
    return weights


def _pack(value: Any, name: str, arrays: Arrays) -> Any:
    """Move the arrays of a nested value into `arrays`, and spell the rest in JSON so that its types survive."""
    if isinstance(value, Tensor | np.generic) or is_array(value):
        array = to_numpy(value.data if isinstance(value, Tensor) else value)
        arrays[name] = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
        kind = "tensor" if isinstance(value, Tensor) else "array" if is_array(value) else "scalar"
        return {kind: name, "dtype": array.dtype.name}
    if isinstance(value, dict):
        return {"dict": [[key, _pack(item, f"{name}/{key}", arrays)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_pack(item, f"{name}/{index}", arrays) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if not isinstance(value, int | float | str | None):
        raise TypeError(f"a checkpoint cannot hold the {type(value).__name__} at {name}; keep arrays and numbers there")
    return value


def _unpack(packed: Any, arrays: Arrays) -> Any:
    match packed:
        case list():
            return [_unpack(item, arrays) for item in packed]
        case {"tuple": items}:
            return tuple(_unpack(items, arrays))
        case {"dict": pairs}:
            return {key: _unpack(item, arrays) for key, item in pairs}
        case {"array": name} | {"tensor": name} | {"scalar": name}:
            array = arrays[name].astype(as_dtype(packed["dtype"]), copy=False)
            return Tensor.wrap(array) if "tensor" in packed else array[()] if "scalar" in packed else array
    return packed
