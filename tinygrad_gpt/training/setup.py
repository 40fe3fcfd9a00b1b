"""Getting the data and the model ready. Every refusal comes before the first step."""

import contextlib
import dataclasses
import warnings
from pathlib import Path
from typing import Any

from tinygrad_gpt import nn, optim
from tinygrad_gpt.backend import as_dtype, choose_device, random, supports_bfloat16
from tinygrad_gpt.models import LanguageModel, load_model
from tinygrad_gpt.models.config import setting
from tinygrad_gpt.nn.lora import LoRALinear
from tinygrad_gpt.nn.recomputation import recomputing
from tinygrad_gpt.tensor.operation import shortcut
from tinygrad_gpt.text import Tokenizer, load_tokenizer
from tinygrad_gpt.text.batches import Dataset
from tinygrad_gpt.text.reading import Text
from tinygrad_gpt.text.token_files import Corpus, open_tokens
from tinygrad_gpt.text.tokenizer import ending_with
from tinygrad_gpt.text.writing import replacing
from tinygrad_gpt.training import data, held_out, memory, run_folder
from tinygrad_gpt.training.console import Console
from tinygrad_gpt.training.packing import can_pack
from tinygrad_gpt.training.parallel import World
from tinygrad_gpt.training.planning import Planner, steps_of
from tinygrad_gpt.training.recipe import Recipe, building
from tinygrad_gpt.training.recipe.optimizers import is_stacked, parameter_roles
from tinygrad_gpt.training.recipe.settings import DataSettings
from tinygrad_gpt.training.run_folder import resuming
from tinygrad_gpt.training.run_folder.checkpoints import Checkpoints, why_no_model_folder

WIDE_ENOUGH_FOR_BFLOAT16 = 128  # a narrower model spends little of its step in matrix products


@shortcut
def bfloat16_is_faster() -> bool:
    """Than float32, on this CPU. Only kernels can make it so."""
    return False


class Setup:
    tokenizer: Tokenizer
    planner: Planner | None = None
    epochs: float | None = None
    format = run_folder.FORMAT  # a run of format 1 cuts long examples, and reads a file as often as it is named

    def __init__(
        self,
        folder: Path,
        recipe: Recipe,
        model: Any,
        world: World,
        console: Console,
        device: str | None,
        optimizer: optim.Optimizer | None,
    ) -> None:
        self.folder, self.recipe, self.model, self.world, self.console = folder, recipe, model, world, console
        self.optimizer = optimizer
        self.own = {"model": model is not None, "optimizer": optimizer is not None}  # what the caller brought
        if optimizer and model is None:
            raise ValueError("an optimizer of your own needs the model whose parameters it holds; pass that too")
        where_it_is = "auto" if model is None else next((weight.device for weight in model.parameters()), "cpu")
        self.device, passed_over = choose_device(device or where_it_is)
        if passed_over:
            console.note(f"Using the CPU: {passed_over}.")
        if warning := world.use_device(self.device):
            console.note(warning)

    def begin(
        self, tokenizer: Tokenizer | None, planner: Planner | None, length: dict[str, float]
    ) -> tuple[Dataset, Dataset]:
        """`length` holds the minutes and the epochs, if they were given."""
        self.planner, self.epochs = planner, length.get("epochs")
        if self.model is None and "init" in self.recipe.model:
            self.model = building.load_initial(self.recipe)
        elif self.model is None and "lora" in self.recipe.model:
            raise ValueError("--lora adapts a model that is already trained; name one with --init")
        elif self.model is None and (not planner or "preset" in self.recipe.model):
            building.find_preset(self.recipe)  # a mistake in [model] should not wait for the tokenizing
        if planner:
            planner.measure(self.device, self._dtype())
        about_data = self.world.from_first(lambda: self._tokenize(tokenizer))
        if planner:  # only the first rank has seen the text
            self.recipe = self.recipe.replace(self.world.from_first(lambda: planner.chosen))
        sets = self._finish()
        if self.recipe.optimizer.decay_stacked is None and any(map(is_stacked, building.trainable(self.model))):
            self.recipe = self.recipe.replace({"optimizer.decay_stacked": True})  # a run that began without it lacks it
        self.world.copy_from_first(list(self.model.named_state().values()))
        record = {"format": self.format, "own": self.own, "device": self.device, "recipe": self.recipe.flat()}
        record |= about_data | ({"length": length} if length else {})
        self.world.from_first(lambda: run_folder.write_record(self.folder, record, self.recipe))
        return sets

    def resume(self, stored: Recipe, device_was_named: bool) -> tuple[Dataset, Dataset]:
        record = run_folder.read_record(self.folder)
        for part, own in record["own"].items():
            if own and not self.own[part]:
                raise ValueError(
                    f"{self.folder} was started from Python with its own {part}; resume it there, with "
                    f"train({part}={part}, out=..., resume=True)"
                )
        self.world.from_first(lambda: resuming.check_weights_are_safe(self.folder))
        self.world.from_first(lambda: resuming.check_data(self.folder, stored, self.recipe, self.console))
        self.world.from_first(lambda: self._tokenize_again(record))
        self.format = record["format"]
        if self.model is None and "init" in self.recipe.model:
            checkpoints = Checkpoints(self.folder)  # they serve even if the initial model has gone
            latest = checkpoints.path(max(checkpoints.steps(), default=0))
            self.model = load_model(latest) if (latest / "config.json").exists() else building.load_initial(self.recipe)
        sets = self._finish()
        if self.recipe != stored or device_was_named:
            record["device"] = self.device if device_was_named else record.get("device")
            self.world.from_first(lambda: run_folder.write_record(self.folder, record, self.recipe))
        return sets

    @property
    def _sources(self) -> dict[str, DataSettings]:
        """The text to train on and any that is held out, by the folders that their tokens go in."""
        settings = self.recipe.data
        named = {run_folder.HELD_OUT_TOKENS: dataclasses.replace(settings, text=settings.held_out_text or [])}
        return {run_folder.TOKENS: settings} | (named if settings.held_out_text else {})

    def _tokenize(self, given: Tokenizer | None) -> dict[str, Any]:
        """Leave the tokenizer, and the tokens of any text, in the run's folder. Gives what the record says of them."""
        tokenizer = building.tokenizer_for(self.model, given, settings := self.recipe.data)
        about: dict[str, Any] = {"data": data.fingerprints(settings.text), "copies": {}}
        if settings.held_out_text:
            about["held_out"] = held_out.fingerprints(settings.held_out_text, about["data"])
        for name, settings in self._sources.items():
            if data.are_tokens(settings.text):
                corpus = data.open_with_tokenizer(settings, self.console, tokenizer)
                data.check_end_of_text(corpus, getattr(self.model, "eos_token_id", None), settings.text[0])
            else:
                with replacing(self.folder) as aside:
                    about["copies"][name] = self._prepare(settings, aside / name, tokenizer)
                corpus = open_tokens([self.folder / name])
            if name == run_folder.TOKENS and (tokenizer := corpus.tokenizer):
                tokenizer.save(self.folder)
                about["eos_token_id"] = tokenizer.eos_token_id
        return about

    def _tokenize_again(self, record: dict[str, Any]) -> None:
        """A finished run has deleted its tokens."""
        for name, hashes in record.get("copies", {}).items():
            if not (self.folder / name).is_dir():
                tokenizer = ending_with(load_tokenizer(self.folder), record["eos_token_id"])
                with replacing(self.folder) as aside:
                    if self._prepare(self._sources[name], aside / name, tokenizer) != hashes:
                        raise ValueError(
                            f"the text does not give the tokens that {self.folder} was trained on; give that text, or "
                            "start a new run from its weights with --init"
                        )

    def _prepare(self, settings: DataSettings, folder: Path, tokenizer: Tokenizer | None) -> list[str]:
        """Gives the hashes of the token files."""
        planner, is_open = self.planner, tokenizer is None and self.model is None
        if is_open and planner and planner.chooses_tokenizer(self.recipe):

            def settle(text: Text) -> DataSettings:
                self.recipe = planner.with_tokenizer(self.recipe, text)
                return self.recipe.data

            data.prepare(dataclasses.replace(settings, tokenizer="bpe"), folder, self.console, None, settle)
        else:
            if is_open and settings.tokenizer is None:
                tokenizer = load_tokenizer(building.default_tokenizer(self.recipe))
            data.prepare(settings, folder, self.console, tokenizer)
        return [file["sha256"] for file in data.fingerprints([str(folder)])]

    def _set_steps(self, sets: tuple[Dataset, Dataset], warmup_steps: int | None) -> None:
        """The warm-up is then filled in again, unless the user gave it."""
        if self.planner:
            with recomputing(self.model) if self.recipe.train.recompute else contextlib.nullcontext():
                self.recipe = self.planner.with_steps(self.recipe, self.model, sets)
        elif self.epochs:
            self.recipe = self.recipe.replace({"train.steps": steps_of(self.epochs, sets[0], self.recipe)})
        self.recipe = building.resolve(self.recipe.replace({"schedule.warmup_steps": warmup_steps}), self.model, False)

    def _finish(self) -> tuple[Dataset, Dataset]:
        corpus, *named = (
            open_tokens([copy] if (copy := self.folder / name).is_dir() else settings.text, repeats=self.format == 1)
            for name, settings in self._sources.items()
        )
        self.tokenizer = data.run_tokenizer(corpus, self.model, self.folder)
        if self.planner:
            self.recipe = self.planner.with_settings(self.recipe, corpus, self.model)
        warmup_steps = self.recipe.schedule.warmup_steps
        model, room = self.model, memory.available(self.device, self.world)
        if model is None:  # a skeleton's memory is never touched, so one that cannot be trained can still be measured
            with nn.init.skipped(), memory.within(room):
                model = building.new_model(self.recipe, self.tokenizer)
        building.check_vocabulary(model, self.tokenizer, pretrained="init" in self.recipe.model)
        longest = max(each.longest_example for each in (corpus, *named))
        self.recipe = building.resolve(self.recipe, model, not self.own["model"], longest)
        self._add_adapters(model.train())
        parameter_roles(model)
        if self.optimizer:
            held = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
            if held.isdisjoint(building.trainable(model)):
                raise ValueError(
                    "the optimizer holds none of this model's trainable parameters, so nothing would be learned; "
                    "build it from model.parameters()"
                )
        if self.planner and not self.own["model"] and self.world.from_first(lambda: self._gains_from_bfloat16(model)):
            self.recipe = self.planner.filled(self.recipe, {"train.dtype": "bfloat16"})
        dtype = self._dtype()
        value_bytes = (as_dtype(dtype) if dtype else model.parameters()[0].dtype).itemsize
        packs = self.format != 1 and self.device == "cpu" and can_pack(model, corpus)
        needed = memory.check(model, self.recipe, value_bytes, room, self.world.size, self.device, packs)
        sets = held_out.datasets(corpus, next(iter(named), None), self.recipe, cut=self.format == 1)
        if self.model is None:
            self.model = building.new_model(self.recipe, self.tokenizer)
        self.model.to(self.device, dtype).train()
        if isinstance(self.model, LanguageModel):
            self.model.tokenizer = self.tokenizer
        self._set_steps(sets, warmup_steps)
        self._describe(corpus, sets[0], needed)
        return sets

    def _add_adapters(self, model: nn.Module) -> None:
        if "lora" in self.recipe.model and not any(isinstance(module, LoRALinear) for module in model.modules()):
            rank = self.recipe.model["lora"]
            if self.optimizer:
                raise ValueError(
                    "the recipe's lora would add adapters that your optimizer does not hold; "
                    f"call nn.add_lora(model, {rank}) before you build the optimizer"
                )
            widest = max((min(p.shape) for p in model.parameters() if p.ndim == 2), default=rank)
            if rank > widest:
                raise ValueError(f"--lora {rank} exceeds the rank of every weight, at most {widest}; 8 or 16 is usual")
            with random.seeded(self.recipe.train.seed):
                nn.add_lora(model, rank)

    def _dtype(self) -> str | None:
        """None leaves the model as it is."""
        if self.recipe.train.dtype != "auto":
            return self.recipe.train.dtype
        return None if self.device == "cpu" else "bfloat16" if supports_bfloat16(self.device) else "float32"

    def _gains_from_bfloat16(self, model: nn.Module) -> bool:
        is_open = self._dtype() is None and model.parameters()[0].dtype == "float32"
        return is_open and (setting(model, "embed_dim") or 0) >= WIDE_ENOUGH_FOR_BFLOAT16 and bool(bfloat16_is_faster())

    def _describe(self, corpus: Corpus, training: Dataset, needed: float) -> None:
        settings, note, sources = self.recipe.train, self.console.note, self.recipe.data.text
        total, trained = self.model.num_parameters(), sum(p.size for p in building.trainable(self.model))
        where = self.device + (f", {self.world.size} ranks" if self.world.size > 1 else "")
        share = f" ({trained:,} trained)" if trained < total else ""
        note(f"Model: {type(self.model).__name__}, {total:,} parameters{share}, on {where}")
        name = sources[0] + f" and {len(sources) - 1} more" * (len(sources) > 1) if sources else "Python's help text"
        if corpus.examples is None:
            vocabulary = f"from a vocabulary of {self.tokenizer.vocab_size:,}"
            note(f"Data:  {name}, {len(training.tokens):,} tokens to train on, {vocabulary}")
        else:
            note(f"Data:  {name}, {data.describe_examples(corpus, training.context, cut=self.format == 1)}")
        passes = f"{settings.accumulate} x " if settings.accumulate > 1 else ""
        note(
            f"Run:   {self.folder}, {settings.steps:,} steps of {passes}{settings.batch_size} x {settings.context} "
            f"tokens, in about {memory.gigabytes(needed)} of memory"
        )
        if self.planner:
            note(self.planner.describe(self.recipe))
        if isinstance(self.model, LanguageModel) and (reason := why_no_model_folder(self.model)):
            say = warnings.warn if self.console.quiet and not self.world.rank else note
            say(f"This run will save only weights, which load_model cannot open: {reason}.")
        if self._gains_from_bfloat16(self.model):
            note("On this CPU, a new run would be faster with --set train.dtype=bfloat16.")
