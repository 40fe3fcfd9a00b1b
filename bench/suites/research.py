"""A training step of each research model of examples/, against the fastest of its forms in PyTorch's eager mode.

python -m bench.suites.research [NAME ...] [--rounds 5]

A step is the forward pass, the backward pass and AdamW, on the CPU. Both sides start from the same weights. A step's
memory is how much higher its process peaks than one that trains the same model on a few tokens.
"""

import argparse
import dataclasses

from bench.harness import runner
from bench.harness.cases import Case

OURS = "our example"
LAYOUTS = ("channels first", "channels last")
TARGETS = {  # the peers are PyTorch's forms, and the number is the speed to reach, as a multiple of the fastest
    Case("mixture of experts, 12 x 64", "train", ("sorted", "indexed"), "mixture_of_experts", 12, 64, repeats=10): 1.3,
    Case("ALiBi, 2 x 1024", "train", ("fused attention",), "alibi", 2, 1024, repeats=3): 1.3,
    Case("minGRU, 8 x 256", "train", ("loop", "log-space"), "min_gru", 8, 256, repeats=3): 2.0,
    Case("classifier, 64 pictures", "train", LAYOUTS, "conv_classifier", 64, repeats=20): 0.7,
}
runner.SIDES |= {side: "research" for case in TARGETS for side in (OURS, *case.peers)}  # each side's process reads this


def measure(case: Case, sides: tuple[str, ...], rounds: int) -> list[runner.Timing]:
    timings = runner.measure([(case, side) for side in sides], "cpu", rounds)
    if problems := [f"{timing.side}: {timing.problem}" for timing in timings if timing.problem]:
        raise SystemExit(f"{case.name}: {'; '.join(problems)}")
    return timings


def main() -> None:
    names = [case.model for case in TARGETS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if set(arguments.names) - set(names) or arguments.rounds < 1:
        parser.error(f"the names are {', '.join(names)}, and there must be a round or more")
    for case, target in TARGETS.items():
        if case.model not in (arguments.names or names):
            continue
        ours, *peers = timings = measure(case, (OURS, *case.peers), arguments.rounds)
        ratio = min(peer.seconds for peer in peers) / ours.seconds
        print(f"{case.name}: {ratio:.2f} times PyTorch's speed (the target is {target})")
        notes = [""] * len(timings)
        if case.model == "alibi":
            idle = measure(dataclasses.replace(case, length=16), (OURS, *case.peers), 1)
            notes = [
                f", {(full.peak_bytes - few.peak_bytes) / 1e6:.0f} MB a step, {full.peak_bytes / 1e6:.0f} MB in all"
                for full, few in zip(timings, idle, strict=True)
            ]
        for timing, note in zip(timings, notes, strict=True):
            side = timing.side if timing is ours else f"PyTorch, {timing.side}"
            print(f"  {side}: {timing.seconds * 1e3:.1f} ms{note}", flush=True)


if __name__ == "__main__":
    main()
