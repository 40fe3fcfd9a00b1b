"""`train`: set up a run, or take one up again, and see it to its end."""

import contextlib
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinygrad_gpt import nn, optim
from tinygrad_gpt.nn.recomputation import recomputing
from tinygrad_gpt.text import Tokenizer
from tinygrad_gpt.text.batches import Dataset
from tinygrad_gpt.text.sources import Source, anchored, as_sources, check_name
from tinygrad_gpt.text.terminal import quoted
from tinygrad_gpt.training import memory, run_folder
from tinygrad_gpt.training.advice import advice, folder_to_use
from tinygrad_gpt.training.console import Console, duration
from tinygrad_gpt.training.loop import Loop, import_flag, resume_command
from tinygrad_gpt.training.loop.callbacks import Callback
from tinygrad_gpt.training.loop.samples import MIN_P, TEMPERATURE
from tinygrad_gpt.training.loop.step import Stepper
from tinygrad_gpt.training.parallel import join_world
from tinygrad_gpt.training.planning import Planner
from tinygrad_gpt.training.recipe import Recipe
from tinygrad_gpt.training.run_folder import resuming
from tinygrad_gpt.training.run_folder.checkpoints import why_no_model_folder
from tinygrad_gpt.training.run_folder.plotting import plot_losses
from tinygrad_gpt.training.setup import Setup


@dataclass(frozen=True, eq=False)  # hashable, as a path is
class Run:
    """What `train` gives. It works as a path to its folder."""

    folder: Path
    model: Any
    tokenizer: Tokenizer
    recipe: Recipe  # with the context, the rate, the warm-up and a new model's config filled in
    step: int

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return run_folder.read_metrics(self.folder)

    @property
    def val_loss(self) -> float | None:
        """The held-out loss that was measured last."""
        return next((row["val_loss"] for row in reversed(self.metrics) if "val_loss" in row), None)

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, {type(self.model).__name__}, step {self.step} of {self.recipe.train.steps})"


def train(
    model: nn.Module | None = None,
    text: Source | Sequence[Source] | None = None,
    recipe: Recipe | Source | None = None,
    *,
    out: Source | None = None,
    resume: bool = False,
    minutes: float | None = None,
    epochs: float | None = None,
    callbacks: Sequence[Callback] = (),
    tokenizer: Tokenizer | None = None,
    optimizer: optim.Optimizer | None = None,
    device: str | None = None,
    stop_after: int | None = None,
    quiet: bool = False,
) -> Run:
    """Train `model`, which needs only `loss(ids, targets)`, in place. With None, the recipe's [model] is built.

    Your model comes back in the mode that it was in, and one that is built here in eval mode.

    text: files and folders of text or of tokens; by default the recipe's
    out: the run's folder; by default runs/<date and time>
    resume: go on from the latest checkpoint in `out`; give the model and the optimizer again if they were your own
    minutes: choose whatever the recipe leaves open, so that the run takes about this long
    epochs: take as many steps as read the text this many times
    callbacks: functions that are called after each step, with a `Progress`
    optimizer: your own, in place of the recipe's; the schedule and the clipping still apply
    device: "auto", "cpu" or "cuda"; by default where your model is, or else where the resumed run was
    stop_after: save and return after this step, leaving the rest to a resume
    """
    started = time.monotonic()
    if model is not None and not (isinstance(model, nn.Module) and callable(getattr(model, "loss", None))):
        raise TypeError(f"train needs an nn.Module with a method loss(ids, targets); got {type(model).__name__}")
    if resume and out is None:
        raise ValueError("--resume needs the run's folder; add --out RUN")
    if stop_after is not None and stop_after < 1:
        raise ValueError(f"--stop-after must be a step, 1 or more; got {stop_after}")
    length = {name: value for name, value in (("minutes", minutes), ("epochs", epochs)) if value is not None}
    for key, value in length.items():
        if not 0 < value <= 10**6:
            raise ValueError(f"--{key} must be a number above 0, and at most a million; got {value}")
    if callable(callbacks) or not all(map(callable, callbacks := list(callbacks))):
        raise TypeError("callbacks is a list of functions, as in callbacks=[lambda progress: print(progress.step)]")
    world = join_world()
    console = Console(quiet or world.rank > 0)
    with contextlib.ExitStack() as stack:
        stack.push(lambda kind, *_: world.fail() if kind else None)
        folder = Path(out).expanduser() if out is not None else None
        stored = resuming.stored_recipe(folder) if resume and folder else None
        recipe = _with_text(recipe or stored or Recipe(), text)
        if stored and folder and length:  # what the first call left open is in the stored recipe
            resuming.check_length(folder, length)
            given = {key: recipe.flat()[key] for key in recipe.given_keys()}
            recipe = stored.replace({key: value for key, value in given.items() if value != []})
        elif epochs and "train.steps" in recipe.given_keys():
            raise ValueError("--epochs and --steps both set the length of the run; give one")
        texts = (*recipe.data.text, *(recipe.data.held_out_text or ()))
        for name in (folder, *texts, recipe.data.tokenizer, recipe.model.get("init")):
            check_name(name or "")
        recipe = resuming.reconcile(stored, recipe) if stored else resuming.with_text_of_initial_run(recipe)
        memory.check_rows(recipe)
        holding = run_folder.locked(folder) if stored and folder else run_folder.claimed(folder)
        folder = Path(world.from_first(lambda: str(stack.enter_context(holding))))
        world.check_shared(folder)
        usual_device = resuming.last_device(folder) if stored and model is None else None
        setup = Setup(folder, recipe, model, world, console, device or usual_device, optimizer)
        modes = {} if model is None else {module: module._training for module in model.modules()}
        stack.callback(lambda: _set_modes(setup.model, modes))
        if stored:
            sets = setup.resume(stored, device is not None)
        else:
            planner = Planner(recipe, minutes, epochs, started, world) if minutes else None
            sets = setup.begin(tokenizer, planner, length)
        run, stopped_by = _take_steps(setup, sets, callbacks, stop_after, started)
        if run.step >= run.recipe.train.steps:
            del sets  # on some systems, a file cannot be deleted while any rank has it mapped
            world.sum([0])
            world.from_first(lambda: run_folder.delete_copies(folder))
    if stopped_by:  # the caller's program is to end, as it would have at once
        raise KeyboardInterrupt if stopped_by == signal.SIGINT else SystemExit(128 + stopped_by)
    return run


def _set_modes(model: Any, modes: dict[nn.Module, bool]) -> None:
    """Each layer gets back the mode that it came with. A new layer gets the model's, and a new model is to be used."""
    for module in () if model is None else model.modules():
        module.training = modes.get(module, modes.get(model, False))


def _with_text(recipe: Recipe | Source, text: Source | Sequence[Source] | None) -> Recipe:
    """Paths become absolute, so that the run resumes from any folder."""
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
    if text is not None and not as_sources(text):
        raise ValueError("the list of text files is empty; give at least one")
    return recipe.replace({} if text is None else {"data.text": as_sources(text)}).with_paths(anchored, Path())


def _take_steps(
    setup: Setup, sets: tuple[Dataset, Dataset], callbacks: Sequence[Callback], stop_after: int | None, started: float
) -> tuple[Run, int]:
    """Gives the run, and the signal that stopped it or 0."""
    model, recipe, world, console = setup.model, setup.recipe, setup.world, setup.console
    with (
        recomputing(model) if recipe.train.recompute else contextlib.nullcontext(),
        contextlib.closing(Stepper(model, sets[0], recipe, world, setup.optimizer)) as stepper,
    ):
        loop = Loop(stepper, sets[1], setup.tokenizer, setup.folder, console)
        loop.callbacks = callbacks
        stepper.may_pack = loop.scores_own_loss = setup.format != 1
        loop.restore()
        if first_step := loop.step:
            console.note(f"Resuming after step {loop.step} of {recipe.train.steps}.")
        for note in world.notes:
            console.note(note)
        stopped_by = loop.run(min(stop_after or recipe.train.steps, recipe.train.steps))
        run = Run(setup.folder, model, setup.tokenizer, recipe, loop.step)
        world.from_first(lambda: _conclude(run, loop, console, time.monotonic() - started, first_step, stopped_by))
    return run, stopped_by


def _conclude(run: Run, loop: Loop, console: Console, seconds: float, first_step: int, stopped_by: int) -> None:
    settings, finished = run.recipe.train, run.step >= run.recipe.train.steps
    if settings.plot and not stopped_by:
        plot_losses([run.folder], run.folder / "loss.png")
    if not finished:
        command = resume_command(run.folder, run.model)
        console.note(f"Stopped after step {run.step}. {loop.what_is_kept()} To go on: {command}")
        return
    if not stopped_by and (text := loop.sample()):
        console.result(f"--- sample ---\n{text}\n---")
    losses = [row["loss"] for row in run.metrics if row["loss"] is not None]
    recent = losses[-max(1, min(20, len(losses) // 10)) :]
    summary = f"Trained to step {run.step} in {duration(seconds)}."
    if losses:
        summary += f" Training loss {losses[0]:.3f} -> {sum(recent) / len(recent):.3f}."
    console.result(summary + ("" if run.val_loss is None else f" Held-out loss {run.val_loss:.4f}."))
    if losses and not console.quiet:
        minutes = seconds / 60 * run.step / (run.step - first_step) if run.step > first_step else 0  # of all its parts
        minutes = run_folder.read_record(run.folder).get("length", {}).get("minutes", minutes)
        console.result("\n".join(advice(loop, sum(recent) / len(recent), run.val_loss, minutes)))
    if settings.plot and not stopped_by:
        console.result(f"Loss curve: {run.folder / 'loss.png'}")
    if reason := why_no_model_folder(run.model):
        weights = str(folder_to_use(loop) / "model.safetensors")
        console.result(f"Load the weights with: model.load_state_dict(safetensors.numpy.load_file({weights!r}))")
        console.note(f"load_model cannot open this run: {reason}.")
    else:
        flags = f"--temperature {TEMPERATURE} --min-p {MIN_P}{import_flag(run.model)}"
        what, command = ("Talk to it", "chat") if loop.stepper.data.has_conversations else ("Sample again", "sample")
        console.result(f"{what}: tinygrad-gpt {command} {quoted(folder_to_use(loop))} {flags}")
