"""Going on from a run: checking that it is resumed as it began, and finding its text for a new one."""

from pathlib import Path

from tinygrad_gpt.text.listing import is_stream, name_of
from tinygrad_gpt.text.sources import WEIGHTS
from tinygrad_gpt.text.terminal import quoted
from tinygrad_gpt.training import run_folder
from tinygrad_gpt.training.console import Console
from tinygrad_gpt.training.data import check_unchanged
from tinygrad_gpt.training.recipe import Recipe
from tinygrad_gpt.training.recipe.settings import ADJUSTABLE, DataSettings
from tinygrad_gpt.training.run_folder.checkpoints import Checkpoints


def stored_recipe(folder: Path) -> Recipe:
    """Edits to the run's recipe.toml are held to the same rule as flags."""
    record = run_folder.read_record(folder)
    try:
        return reconcile(Recipe().replace(record.get("recipe")), Recipe.load(folder / run_folder.RECIPE))
    except ValueError as error:
        raise ValueError(f"{folder / run_folder.RECIPE} has been edited: {error}") from None


def reconcile(stored: Recipe, asked: Recipe) -> Recipe:
    """The run's recipe with the changes that cannot alter what it learns. Any other is refused."""
    before, after = stored.flat(), asked.flat()
    free = {*ADJUSTABLE, "data.text", *({"data.held_out_text"} & before.keys())}  # data is compared by its contents
    if stored.train.batch_size * stored.train.accumulate == asked.train.batch_size * asked.train.accumulate:
        free |= {"train.batch_size", "train.accumulate"}
    if stored.schedule.kind == "constant" and asked.train.steps > stored.train.steps:
        free.add("train.steps")
    changes = {key: value for key, value in after.items() if value != before.get(key) and value != []}
    if conflicts := [key for key in changes if key not in free]:
        described = (
            f"{key} is {after[key]!r}, "
            + (f"but the run has {before[key]!r}" if key in before else "which the run did not set")
            for key in conflicts
        )
        raise ValueError(
            f"a resumed run keeps its settings: {'; '.join(described)}. Leave out what conflicts, or start a new run "
            "from this one's weights with --init"
        )
    return stored.replace(changes)


def check_length(folder: Path, length: dict[str, float]) -> None:
    """`minutes` and `epochs` may be given again, as they were. The run keeps the steps that they led to."""
    before = run_folder.read_record(folder).get("length", {})
    for name, value in length.items():
        if value != before.get(name):
            raise ValueError(
                f"a resumed run keeps its steps, and this one did not begin with --{name} {value:g}. Leave that out, "
                "or start a new run from this one's weights with --init"
            )


def check_weights_are_safe(folder: Path) -> None:
    """With no checkpoint a run starts again from step 0, and would save over whatever it had learned."""
    trained = [place for place in (folder, folder / "best") if (place / WEIGHTS).exists()]
    if trained and not Checkpoints(folder).steps():
        raise ValueError(
            f"{folder} holds trained weights but no checkpoint to resume from; "
            f"start a new run with --init {quoted(trained[0])}"
        )


def last_device(folder: Path) -> str:
    """A run stays on its device unless it is told otherwise. If its GPU has gone, "auto" says why."""
    return "cpu" if run_folder.read_record(folder).get("device") == "cpu" else "auto"


def check_data(folder: Path, stored: Recipe, recipe: Recipe, console: Console) -> None:
    sources, before = recipe.data.text, run_folder.read_record(folder)["data"]
    gone = not any(Path(source).exists() for source in sources if not is_stream(source))
    if gone and sources == stored.data.text and (folder / run_folder.TOKENS).is_dir():
        if before:
            console.note(f"{sources[0]} is missing, so the run goes on with its own copy of the tokens.")
    else:
        check_unchanged(before, sources)
    has_copy = recipe.data.held_out_text == stored.data.held_out_text and (folder / run_folder.HELD_OUT_TOKENS).is_dir()
    if recipe.data.held_out_text and not has_copy:
        check_unchanged(run_folder.read_record(folder)["held_out"], recipe.data.held_out_text)


def with_text_of_initial_run(recipe: Recipe) -> Recipe:
    """A run that starts from another's weights, and names no text, goes on with that run's, read in the same way."""
    model = Path(recipe.model.get("init", ""))
    if recipe.data.text or not model.is_absolute() or not (run := run_folder.run_of(model)):
        return recipe
    record = run_folder.read_record(run)
    theirs = Recipe().replace(record["recipe"]).data

    def checked(sources: list[str], key: str, copy: Path) -> list[str]:
        if not (gone := [source for source in sources if is_stream(source) or not Path(source).exists()]):
            check_unchanged(record[key], sources)
        elif not copy.is_dir():
            raise FileNotFoundError(f"{run} was trained on {name_of(gone[0])}, and keeps no copy of it; name the text")
        return [str(copy)] if gone else sources

    changes = {"data.text": checked(theirs.text, "data", run / run_folder.TOKENS)}
    if theirs.held_out_text and not recipe.data.held_out_text:
        changes["data.held_out_text"] = checked(theirs.held_out_text, "held_out", run / run_folder.HELD_OUT_TOKENS)
    for name in ("encoding", "field", "ignore_fields", "special", "held_out"):
        if getattr(recipe.data, name) == getattr(DataSettings(), name):
            changes[f"data.{name}"] = getattr(theirs, name)
    return recipe.replace(changes)
