"""The check starts with only numpy and CuPy. Any other package that is missing costs some of its parts."""

import importlib.util
import sys
from collections.abc import Collection
from typing import NamedTuple

ON_THE_GPU = ("kernels", "training", "decoding", "memcheck", "racecheck")
TIMED = ("ours", "cpu", "profile", "torch.compile", "shakespeare", "transformers")
WHOLE_RUNS = ("mini", "shakespeare")


class Package(NamedTuple):
    name: str  # as pip knows it
    parts: Collection[str] = ()  # which cannot run without it
    besides: str = ""


PACKAGES = {
    "ml_dtypes": Package("ml_dtypes", (*ON_THE_GPU, *TIMED, "mini")),
    "cudnn": Package("nvidia-cudnn-frontend", (), "flash attention, so a card from Ampere on fails the check"),
    "numba": Package("numba", (*TIMED, "mini")),
    "platformdirs": Package("platformdirs", (*TIMED, "mini")),
    "psutil": Package("psutil", (*TIMED, "mini")),
    "tomli_w": Package("tomli-w", WHOLE_RUNS),
    "filelock": Package("filelock", WHOLE_RUNS),
    "safetensors": Package("safetensors", WHOLE_RUNS),
    "tokenizers": Package("tokenizers", WHOLE_RUNS),
    "tqdm": Package("tqdm", WHOLE_RUNS),
    "matplotlib": Package("matplotlib", (), "the chart"),
    "torch": Package("torch", ("torch.compile", "transformers")),
    "transformers": Package("transformers", ("transformers",)),
}


def is_missing(module: str) -> bool:
    return sys.modules.get(module) is None and importlib.util.find_spec(module) is None


def missing_for(part: str) -> list[str]:
    return [package.name for module, package in PACKAGES.items() if part in package.parts and is_missing(module)]


def costs(chosen: Collection[str]) -> list[str]:
    """A line for each missing package that matters to these parts."""
    lines = []
    for package in (package for module, package in PACKAGES.items() if is_missing(module)):
        parts = [part for part in chosen if part in package.parts]
        if cost := f"the part{'s' * (len(parts) > 1)} {', '.join(parts)}" if parts else package.besides:
            lines.append(f"{package.name} is not installed, which costs {cost}.")
    return lines
