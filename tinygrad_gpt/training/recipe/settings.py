"""The keys of a recipe's tables, with their defaults and limits. None means that the run decides."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from tinygrad_gpt.models.config import BelowOne, Count, Limit, Rate

CountOrOff = Annotated[int, Limit(lambda n: n >= 0, "a whole number, 0 or more")]
Seed = Annotated[int, Limit(lambda n: 0 <= n < 2**32, "a whole number from 0 to 4294967295")]
Share = Annotated[float, Limit(lambda x: 0 <= x <= 1, "a number from 0 to 1")]
AboveZero = Annotated[float, Limit(lambda x: 0 < x <= 1, "a number above 0 and at most 1")]
HeldOut = Annotated[float, Limit(lambda x: x == 0 or 1e-12 <= x < 1, "0, or a share from 1e-12 to just below 1")]
Betas = Annotated[tuple[BelowOne, BelowOne], Limit(lambda pair: len(pair) == 2, "a list of 2 numbers")]
Names = Annotated[list[str], Limit(all, "names that are not empty")]


@dataclass(slots=True)
class DataSettings:
    text: Names = field(default_factory=list)  # files and folders; with none, Python's own help text
    tokenizer: str | None = None  # byte, char, bpe, a tokenizer.json or a model
    vocab_size: Count | None = None  # of bpe
    vocab_sample: AboveZero | None = None  # the share of the text that bpe is learned from
    encoding: str | None = None
    field: str = "text"  # of a table or of JSON
    ignore_fields: Names | None = None  # of records and of their messages
    special: bool = False  # whether "<|endoftext|>" in the text is that token
    held_out: HeldOut = 0.1
    held_out_text: Names | None = None  # files and folders to score on, in place of that share


@dataclass(slots=True)
class OptimizerSettings:
    name: Literal["adamw", "muon"] = "adamw"
    lr: Rate | None = None
    embedding_lr: Rate | None = None
    head_lr: Rate | None = None
    hidden_lr: Rate | None = None
    betas: Betas = (0.9, 0.99)
    eps: Rate = 1e-8
    momentum: BelowOne = 0.95  # Muon's
    weight_decay: Rate = 0.1  # of matrices only
    decay_stacked: bool | None = None  # of weights with three axes or more too; a new run turns it on
    clip: Rate = 1.0  # 0 turns it off


@dataclass(slots=True)
class ScheduleSettings:
    kind: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: CountOrOff | None = None
    min_lr_ratio: Share = 0.1
    decay_fraction: AboveZero = 0.6  # of the run, in which "linear" falls


@dataclass(slots=True)
class TrainSettings:
    steps: Count = 800
    batch_size: Count = 12  # rows a pass, over all ranks
    accumulate: Count = 1  # passes a step
    context: Count | None = None
    seed: Seed = 0
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    tf32: bool = False  # float32 products on a GPU's tensor cores
    recompute: bool = False
    check_memory: bool = True
    save_every: CountOrOff = 200
    eval_every: CountOrOff = 200
    eval_tokens: Count = 4096  # along the way; the end takes all that is held out
    sample_every: CountOrOff = 400
    sample_tokens: CountOrOff = 200  # 0 turns samples off
    log_every: Count = 10  # steps between reads from a GPU
    max_skipped: Count = 10  # steps in a row that are not finite, at which the run stops
    plot: bool = True


# These change what is reported or where the work is done, not what is learned, so a resumed run may alter them.
ADJUSTABLE = {f"train.{name}" for name in ("recompute", "check_memory", "sample_tokens", "max_skipped", "plot")}
ADJUSTABLE |= {f"train.{name}_every" for name in ("save", "eval", "sample", "log")}
