"""What is measured, and against whom."""

from dataclasses import dataclass, replace
from typing import Literal

from bench.harness.requests import REQUESTS

Precision = Literal["float32", "bfloat16", "bfloat16 weights", "int8"]
PYTORCH = ("pytorch", "torch.compile")
FLOOR, FOUR_BITS = "memory floor", "llama.cpp Q4_0"
RUNTIMES = ("transformers", "ctranslate2", "llama.cpp", FOUR_BITS)
SMOL, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
UNGUESSED = "ours, with no guesses"
GUESSERS = (UNGUESSED, "transformers", "llama.cpp")
PADDED, FLATTENED, ONE_BY_ONE = PEFT = ("peft, padded", "peft, flattened", "peft, one by one")
SHORTEST = 60  # tokens of an example to fine-tune on. The longest has the case's length
FORMULAS = ("textbook", "soft-capped", "sigmoid")  # the models of sides/formula_models.py


@dataclass(frozen=True)
class Case:
    name: str
    kind: Literal["train", "fine-tune", "prefill", "decode", "chain", "gelu", "layer"]
    peers: tuple[str, ...]
    model: str = "small"  # a preset, SMOL, one of FORMULAS, or "custom" for a user's block of plain ops
    batch: int = 1
    length: int = 64  # tokens a row: trained on, read, or generated; or ops in the chain
    repeats: int = 1  # timings in each round
    prompt: int = 1  # tokens before the first that is decoded
    request: str = ""  # one of REQUESTS in place of random ids, with guessing on
    precision: Precision = "float32"  # on the CPU; a GPU uses bfloat16 if it can
    use_cache: bool = True
    captured: bool = False

    @property
    def units(self) -> int:
        return self.batch * (self.length if self.kind != "fine-tune" else (SHORTEST + self.length) // 2)


def _and_in_bfloat16(case: Case) -> list[Case]:
    return [case, replace(case, name=f"{case.name}, bfloat16", precision="bfloat16")]


def _in_each_precision(case: Case) -> list[Case]:
    """Each with the peers that have it on a CPU. Only a model that was published in bfloat16 gets such weights."""
    lacking: dict[Precision, set[str]] = {
        "float32": {"openvino", FOUR_BITS},
        "bfloat16": {"ctranslate2", FOUR_BITS},
        "bfloat16 weights": {"ctranslate2", "transformers", FOUR_BITS},
        "int8": {"transformers"},
    }
    return [
        replace(
            case,
            name=case.name if precision == "float32" else f"{case.name}, {precision}",
            precision=precision,
            peers=tuple(peer for peer in case.peers if peer not in absent),
        )
        for precision, absent in lacking.items()
        if precision != "bfloat16 weights" or "/" in case.model
    ]


SUITES = {
    "training": [
        Case("train mini, 12 x 64", "train", (*PYTORCH, "jax"), "mini", 12, 64, repeats=10),
        *_and_in_bfloat16(
            Case("train mini, captured, 12 x 64", "train", (*PYTORCH, "jax"), "mini", 12, 64, repeats=10, captured=True)
        ),
        *_and_in_bfloat16(Case("train small, 4 x 64", "train", (*PYTORCH, "jax"), "small", 4, 64)),
        *_and_in_bfloat16(Case("train small, 1 x 1024", "train", PYTORCH, "small", 1, 1024)),
        Case("train llama-mini, 12 x 64", "train", PYTORCH, "llama-mini", 12, 64, repeats=10),
        Case("train a user's block, 12 x 64", "train", PYTORCH, "custom", 12, 64, repeats=10),
        *(
            Case(f"train {name} formulas{how}, 12 x 64", "train", PYTORCH, name, 12, 64, repeats=10, captured=bool(how))
            for name in FORMULAS
            for how in ("", ", captured")
        ),
        Case("LoRA on SmolLM2, 4 x 60 to 360", "fine-tune", PEFT, INSTRUCT, 4, 360),
        Case("GELU as a formula, 768 x 512", "gelu", ("our built-in", *PYTORCH), batch=768, length=512, repeats=50),
        Case("a gated norm as a formula, 768 x 512", "layer", PYTORCH, batch=768, length=512, repeats=50),
        Case("chain of tiny ops", "chain", PYTORCH[:1], length=1000, repeats=5),
    ],
    "gpu": [  # only there, as a CPU would take minutes
        *(
            Case(f"train small, {batch} x 1024", "train", PYTORCH[1:], "small", batch, 1024, repeats=3)
            for batch in (64, 32)
        ),
        Case("decode 256", "decode", RUNTIMES[:1], length=256),
    ],
    "generation": [
        *_in_each_precision(Case("prefill 512", "prefill", RUNTIMES, length=512)),
        *_in_each_precision(Case("decode", "decode", (*RUNTIMES, FLOOR), length=64)),
        *_in_each_precision(Case("decode, batch 8", "decode", RUNTIMES[:2], batch=8, length=16)),
        *_in_each_precision(Case("SmolLM2, prefill 512", "prefill", (*RUNTIMES, "openvino"), SMOL, length=512)),
        *_in_each_precision(Case("SmolLM2, decode", "decode", (*RUNTIMES, "openvino", FLOOR), SMOL, length=64)),
        Case("decode at position 16", "decode", (), length=16, prompt=16),
        Case("decode at position 1000", "decode", (), length=16, prompt=1000),
        Case("decode without the cache", "decode", RUNTIMES[:1], length=32, use_cache=False),
    ],
    "guessing": [
        each
        for name in REQUESTS
        for each in _in_each_precision(Case(f"guess {name}", "decode", GUESSERS, INSTRUCT, length=128, request=name))
    ],
}
