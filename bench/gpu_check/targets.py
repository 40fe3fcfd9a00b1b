"""The timings that the parts leave in the folder, held against the targets for one H100."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.gpu_check.parts import TIMINGS
from bench.harness.cases import Case
from bench.harness.report import find
from bench.harness.runner import Timing

TRAINING_TARGET, DECODING_TARGET, TIMES_TRANSFORMERS, MINI_TIMES_COMPILE = 470_000, 3_000, 5, 2
SHAKESPEARE_LOSS = 1.47  # nanoGPT's

SMALL, SMALL_64 = (
    Case(f"train small, {batch} x 1024", "train", ("torch.compile",), "small", batch, 1024, repeats=3, captured=True)
    for batch in (32, 64)
)
MINI = Case("train mini, 12 x 64", "train", ("cpu", "torch.compile"), "mini", 12, 64, repeats=20, captured=True)
DECODE = Case("decode 256", "decode", ("cpu", "transformers"), length=256)
SHORT = Case("train small, 4 x 64", "train", ("cpu",), "small", 4, 64, captured=True)
CASES = (SMALL, DECODE, MINI, SHORT, SMALL_64)  # the most valuable first


def save(timing: Timing, folder: Path) -> None:
    with (folder / TIMINGS).open("a", encoding="utf-8") as file:
        print(json.dumps(dataclasses.asdict(timing)), file=file)


def load(folder: Path) -> list[Timing]:
    path = folder / TIMINGS
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines() if path.exists() else [])
    return [Timing(**row | {"case": Case(**row["case"] | {"peers": tuple(row["case"]["peers"])})}) for row in rows]


def _best_rate(timings: Sequence[Timing], side: str, *cases: Case) -> float | None:
    found = (find(timings, case, side, "cuda") for case in cases)
    return max((x.case.units / x.seconds for x in found if x and x.samples), default=None)


def _verdict(target: str, value: float | None, least: float | None, unit: str = "tokens/s") -> str:
    if value is None or least is None:
        return f"not measured  {target}"
    return f"{'met' if value >= least else 'MISSED':<14}{target}: {value:,.0f} against {least:,.0f} {unit}"


def verdicts(timings: Sequence[Timing], card: str = "H100") -> Iterator[str]:
    def on_an_h100(work: str, rate: float | None, least: float) -> str:
        target = f"{work} reaches the target for an H100"
        return _verdict(target, rate, least) if "H100" in card or "H200" in card else f"{'n/a':<14}{target}"

    batches = [x.case for x in timings if (x.case.model, x.case.length) == (SMALL.model, SMALL.length)]  # that fitted
    training, compiled = (_best_rate(timings, side, *batches) for side in ("ours", "torch.compile"))
    yield _verdict("training is ahead of torch.compile", training, compiled)
    yield on_an_h100("training", training, TRAINING_TARGET)
    mini, compiled = (_best_rate(timings, side, MINI) for side in ("ours", "torch.compile"))
    yield _verdict(
        f"mini is {MINI_TIMES_COMPILE} times torch.compile", mini, compiled and MINI_TIMES_COMPILE * compiled
    )
    for theirs in (x for x in timings if x.side == "torch.compile" and x.samples):
        ours = find(timings, theirs.case, "ours", "cuda")
        our_peak = ours.peak_bytes / 1e6 if ours and ours.samples else None
        yield _verdict(
            f"torch.compile needs as much memory, {theirs.case.name}", theirs.peak_bytes / 1e6, our_peak, "MB"
        )
    decoding, peer = (_best_rate(timings, side, DECODE) for side in ("ours", "transformers"))
    yield on_an_h100("decoding", decoding, DECODING_TARGET)
    yield _verdict(f"decoding is {TIMES_TRANSFORMERS} times transformers", decoding, peer and TIMES_TRANSFORMERS * peer)
