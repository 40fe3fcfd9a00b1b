"""The training loop: step, log, evaluate, save, sample."""

import itertools
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tinygrad_gpt.backend import array_module, device_of, is_float
from tinygrad_gpt.models import LanguageModel
from tinygrad_gpt.tensor.tensor import now
from tinygrad_gpt.text import Tokenizer
from tinygrad_gpt.text.batches import Dataset, Span, count_targets
from tinygrad_gpt.text.terminal import quoted
from tinygrad_gpt.text.writing import sync
from tinygrad_gpt.training import memory, run_folder
from tinygrad_gpt.training.console import Advance, Console
from tinygrad_gpt.training.evaluation import total_loss
from tinygrad_gpt.training.loop.callbacks import Callback, Progress, logged_means
from tinygrad_gpt.training.loop.samples import sample_text
from tinygrad_gpt.training.loop.signals import deferred_signals
from tinygrad_gpt.training.loop.step import Outcome, Stepper
from tinygrad_gpt.training.run_folder import Row
from tinygrad_gpt.training.run_folder.checkpoints import Checkpoints

LONG_EVALUATION = 1e12  # parameters times tokens: many seconds on a CPU


class Loop:
    scores_own_loss = True  # a run of format 1 goes on with the next token's, which its best checkpoint was chosen by

    def __init__(self, stepper: Stepper, held_out: Dataset, tokenizer: Tokenizer, folder: Path, console: Console):
        self.stepper, self.held_out, self.tokenizer, self.console = stepper, held_out, tokenizer, console
        self.model, self.world, self.settings = stepper.model, stepper.world, stepper.recipe.train
        self.folder, self.checkpoints = folder, Checkpoints(folder)
        self.step = self.saved_step = self.best_step = 0
        self.best_loss = self.latest_loss = math.inf  # on the sample of held-out rows
        self.callbacks: Sequence[Callback] = ()
        self.stopping = False  # at a callback's wish
        self.skipped_in_a_row = 0
        self.unread: list[Outcome] = []
        self.clock = time.perf_counter()
        # Along the way an even sample of the held-out rows is scored, always the same one.
        spans = held_out.evaluation_spans()
        every = max(1, math.ceil(count_targets(spans) / self.settings.eval_tokens))
        self.sampled_spans, self.other_spans = spans[::every], [s for i, s in enumerate(spans) if i % every]

    def restore(self) -> None:
        """Go to the latest checkpoint, if there is one, and finish whatever a crash cut short."""
        if step := self.world.from_first(lambda: max(self.checkpoints.steps(), default=0)):
            self.model.load_state_dict((progress := self.checkpoints.read(step))["model"])
            with self.stepper.following_changes(step):  # those that callbacks had made
                for name, parameter in self.model.named_parameters() if "frozen" in progress else ():
                    parameter.requires_grad = name not in progress["frozen"]
            if len(progress["optimizers"]) != len(self.stepper.optimizers):
                raise ValueError("the run has other optimizers than the recipe builds; pass its own as `optimizer`")
            for optimizer, saved in zip(self.stepper.optimizers, progress["optimizers"], strict=True):
                optimizer.load_state_dict(saved)
            self.step = self.saved_step = step
            self.best_step, self.best_loss = progress["best_step"], progress["best_loss"] or math.inf
            self.latest_loss = progress.get("latest_loss") or self.best_loss
            self.world.from_first(lambda: self.checkpoints.tidy(progress))
        self.world.from_first(lambda: run_folder.rewind_metrics(self.folder, step))

    def run(self, last_step: int) -> int:
        """Train up to `last_step`. Gives the signal that stopped it sooner, or 0."""
        settings, signal = self.settings, 0
        read_every = 1 if device_of(self.stepper.parameters[0].data) == "cpu" or self.callbacks else settings.log_every
        slow_ending = count_targets(self.other_spans) * self.model.num_parameters() > LONG_EVALUATION
        with deferred_signals() as received, self.console.bar("Training", settings.steps, self.step, "step") as advance:
            self.clock = time.perf_counter()
            while self.step < last_step and not signal and not self.stopping:
                self.step += 1
                with memory.with_advice(settings.batch_size, settings.accumulate):
                    self.unread.append(self.stepper(self.step))
                for note in self.stepper.new_notes():
                    self.console.note(note)
                number = received[0] if received else 0  # read once, since a handler may run at any moment
                signallers, numbers = self.world.sum([bool(number), number])
                signal = int(numbers // max(1, signallers))  # one rank's signal stops them all at this step
                evaluate = self.step == settings.steps or self.is_due(settings.eval_every)
                save = bool(signal) or self.step == last_step or self.is_due(settings.save_every)
                save |= slow_ending and self.step == settings.steps - 1
                sample = self.is_due(settings.sample_every) and self.step < settings.steps and not signal
                if evaluate or save or sample:
                    self.stepper.learn.reset()  # they need the memory that it holds
                if evaluate or save or sample or len(self.unread) >= read_every:
                    self.log(advance, evaluate, save)
                    if sample and not self.skipped_in_a_row and (text := self.sample()):
                        self.console.note(f"--- sample at step {self.step} ---\n{text}\n---")
                    if evaluate or save or sample:
                        self.clock = time.perf_counter()  # tokens/s counts only the steps
        return signal

    def is_due(self, every: int) -> bool:
        return every > 0 and self.step % every == 0

    def log(self, advance: Advance, evaluate: bool, save: bool) -> None:
        rows = self.read_outcomes()
        row, finished = rows[-1], self.step == self.settings.steps
        advance(len(rows), f"loss {row['loss']:.3f}  {row['tokens_per_second']:,.0f} tokens/s")
        if rows[0]["step"] == 1:
            self.console.note(f"step 1/{self.settings.steps}: loss {rows[0]['loss']:.4f}")
        # Weights that give no finite loss must never replace a checkpoint that did.
        healthy = not self.skipped_in_a_row
        if evaluate := evaluate and bool(count_targets(self.sampled_spans)):
            self.latest_loss, row["val_loss"] = self.evaluate(whole=finished)
        if self.callbacks and self.call_back(row) and evaluate:  # the score is that of the weights that are saved
            self.latest_loss, row["val_loss"] = self.evaluate(whole=finished)
        if evaluate:
            healthy = math.isfinite(row["val_loss"]) and (healthy or finished)
            self.console.note(
                f"step {self.step}/{self.settings.steps}: loss {row['loss']:.4f}, held-out loss {row['val_loss']:.4f}"
            )
            if healthy and self.latest_loss < self.best_loss:
                self.best_step, self.best_loss, save = self.step, self.latest_loss, True
        save |= self.stopping
        healthy = healthy and (not save or self.weights_are_finite())
        self.write(rows, save and healthy)
        if self.skipped_in_a_row >= self.settings.max_skipped or (finished and not healthy):
            first = self.step - max(0, self.skipped_in_a_row - 1)
            raise FloatingPointError(
                f"the loss or the gradient has not been finite since step {first}, so the run stops at step "
                f"{self.step}. {self.what_is_kept()} Try a lower --lr, or more warm-up"
            )

    def call_back(self, row: Row) -> bool:
        """Gives whether the callbacks wrote to the model's weights."""
        progress = Progress(self.step, self.model, self.stepper.optimizers, row, self.folder, self.world.rank)
        before = now()
        with self.stepper.following_changes(self.step):
            for callback in self.callbacks:
                callback(progress)
            if progress.model is not self.model or progress.metrics is not row:
                raise ValueError("a callback cannot replace progress.model or progress.metrics; change them in place")
            self.stepper.optimizers = list(progress.optimizers)
        wrote = any(tensor.version.changed > before for tensor in self.model.named_state().values())
        self.stopping, wrote = map(bool, self.world.sum([progress.stopping, wrote]))  # one rank speaks for all
        self.clock = time.perf_counter()
        return wrote

    def read_outcomes(self) -> list[Row]:
        values = [(float(outcome.loss), float(outcome.grad_norm)) for outcome in self.unread]  # waits for the device
        moment = time.perf_counter()
        speed = round(sum(outcome.tokens for outcome in self.unread) / (moment - self.clock), 1)
        rows: list[Row] = []
        for step, outcome, (loss, norm) in zip(itertools.count(self.step - len(values) + 1), self.unread, values):
            rows.append({"step": step, "loss": loss, "lr": outcome.lr, "grad_norm": norm, "tokens_per_second": speed})
            rows[-1].update(logged_means(outcome.logged, self.world))
            if math.isfinite(loss + norm):
                self.skipped_in_a_row = 0
            else:
                self.skipped_in_a_row += 1
                rows[-1]["skipped"] = True
                self.console.note(
                    f"step {step}: not finite (loss {loss:.4g}, gradient norm {norm:.4g}); update skipped"
                )
        self.unread, self.clock = [], moment
        return rows

    def evaluate(self, whole: bool) -> tuple[float, float]:
        """The loss on the sample, by which checkpoints are compared, and the loss to report."""
        rest = self.other_spans if whole else []
        with self.console.bar("Evaluating", (len(self.sampled_spans) + len(rest)) // self.world.size) as advance:

            def total(spans: list[Span]) -> float:
                rows = math.ceil(self.settings.batch_size / self.world.size)  # the shape that is known to fit
                return total_loss(self.model, self.held_out, spans, rows, self.world, advance, self.scores_own_loss)

            sampled, others = total(self.sampled_spans), total(rest)
        count = count_targets(self.sampled_spans)
        return sampled / count, (sampled + others) / (count + count_targets(rest))

    def weights_are_finite(self) -> bool:
        arrays = [parameter.data for parameter in self.stepper.parameters if is_float(parameter.dtype)]
        return all(bool(array_module(array).isfinite(array).all()) for array in arrays)

    def write(self, rows: list[Row], save: bool) -> None:
        """The rows reach the disk before the checkpoint that covers them, so none is ever lost."""
        if self.world.rank == 0:
            try:
                run_folder.append_metrics(self.folder, rows)
                if save:
                    sync(self.folder / run_folder.METRICS)
                    self.checkpoints.save(self.model, self.tokenizer, self.stepper.optimizers, self.progress())
            except OSError as error:
                raise OSError(
                    f"could not write to {self.folder} at step {self.step} ({error}). {self.what_is_kept()} "
                    f"Make room, then: {resume_command(self.folder, self.model)}"
                ) from error
        if save:
            self.saved_step = self.step

    def progress(self) -> dict[str, Any]:
        losses = {"best_loss": self.best_loss, "latest_loss": self.latest_loss}
        finite = {name: loss if math.isfinite(loss) else None for name, loss in losses.items()}
        frozen = [name for name, parameter in self.model.named_parameters() if not parameter.requires_grad]
        return {"step": self.step, "seed": self.settings.seed, "best_step": self.best_step, "frozen": frozen, **finite}

    def what_is_kept(self) -> str:
        return f"The checkpoint of step {self.saved_step} is intact." if self.saved_step else "There is no checkpoint."

    def sample(self) -> str:
        """It has a seed of its own, so it leaves the run as it would be without."""
        if self.console.quiet or not self.settings.sample_tokens or not isinstance(self.model, LanguageModel):
            return ""
        data, prompt = self.stepper.data, []
        if data.examples is not None:
            span = (self.sampled_spans or data.training_spans(0, 0, 1))[0]
            prompt = (self.held_out.tokens).read(span.start, span.first_target).tolist()
        try:
            return sample_text(self.model, self.tokenizer, prompt, self.settings.sample_tokens, self.settings.seed)
        except (ValueError, NotImplementedError) as error:
            self.console.note(f"No sample: {error}")
            return ""


def resume_command(folder: Path, model: object) -> str:
    return f"tinygrad-gpt train --resume --out {quoted(folder)}{import_flag(model)}"


def import_flag(model: object) -> str:
    """What a command needs to know a model of the user's own."""
    module = type(model).__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    return f" --import {quoted(file)}" if file and not module.startswith(("tinygrad_gpt.", "__main__")) else ""
