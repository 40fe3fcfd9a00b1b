"""What a finished run tells its user: its score, whether it overfitted, the folder to use, and what would help most."""

import math
from collections.abc import Iterator
from pathlib import Path

from tinygrad_gpt.models import LanguageModel
from tinygrad_gpt.text.batches import count_targets
from tinygrad_gpt.training.evaluation import scored_bytes
from tinygrad_gpt.training.loop import Loop
from tinygrad_gpt.training.packing import has_stock_loss
from tinygrad_gpt.training.planning import most_epochs, rows_an_epoch

RISE = 1.01  # a held-out loss this many times its lowest has risen by more than chance
GAP = 1.2  # a held-out loss this many times the training loss shows that the text is being learned by heart


def overfitted(loop: Loop) -> bool:
    return 0 < loop.best_step < loop.step and loop.latest_loss > RISE * loop.best_loss


def folder_to_use(loop: Loop) -> Path:
    return loop.folder / "best" if overfitted(loop) else loop.folder


def advice(loop: Loop, training_loss: float, held_out_loss: float | None, minutes: float) -> Iterator[str]:
    if held_out_loss is None:
        yield "No text was held out, so nothing shows whether the model overfitted. --held-out TEXT would."
        return
    if has_stock_loss(loop.model) or not isinstance(loop.model, LanguageModel):  # any other loss is not in nats
        spans = loop.held_out.evaluation_spans()
        bits = held_out_loss * count_targets(spans) / math.log(2) / scored_bytes(loop.held_out, spans, loop.tokenizer)
        yield f"Score: {bits:.3f} bits per byte of held-out text. Lower is better, whichever the tokenizer."
    rows = loop.step * loop.settings.batch_size * loop.settings.accumulate
    epochs = rows / rows_an_epoch(loop.stepper.data)
    read = f"It read the text {epochs:.1f} times" if epochs >= 1 else f"It read {epochs:.1%} of the text"
    if overfitted(loop):
        cause = "overfitted" if epochs > 1 else "got worse"  # what is seen once cannot have been learned by heart
        yield (
            f"{read} and {cause}: the held-out loss was lowest at step {loop.best_step}, and has since risen by "
            f"{loop.latest_loss - loop.best_loss:.3f}. Use {folder_to_use(loop)}, which is the model of that step."
        )
        yield "More text would help most; with this text, train less." if epochs > 1 else "A lower --lr may help."
    elif epochs > 2 and held_out_loss > GAP * training_loss:
        watched = 0 < loop.settings.eval_every < loop.step
        verdict = "and stopped before it overfitted" if watched else "and may have overfitted"
        yield f"{read}, knows it much better than the held-out text, {verdict}. Use {loop.folder}."
        yield "More text would help most. More time would not."
    else:
        yield f"{read} and did not overfit. Use {loop.folder}."
        if epochs >= most_epochs(loop.stepper.recipe):  # where --minutes stops
            yield "More text would help most."
        else:
            yield f"More time would help most{f': try --minutes {max(1, round(4 * minutes))}' if minutes else ''}."
