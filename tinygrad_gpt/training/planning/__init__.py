"""From `minutes` or `epochs` to a recipe that is fixed in steps. What the user has chosen stays as it is."""

import dataclasses
import json
import math
import time
from typing import Any

import numpy as np

from tinygrad_gpt.models.registry import presets
from tinygrad_gpt.text.batches import Dataset, count_targets
from tinygrad_gpt.text.reading import Text
from tinygrad_gpt.text.token_files import Corpus
from tinygrad_gpt.training.console import duration
from tinygrad_gpt.training.parallel import World
from tinygrad_gpt.training.planning import rule, timing
from tinygrad_gpt.training.recipe import Recipe, building

EFFICIENCY = 0.6  # a step's FLOPs a second, over a lone matrix product's
HELD_OUT_TO_TRAINED = 0.15  # at most, in tokens, so that the last evaluation takes a twentieth of the time
SAVED_A_SECOND = 30e6  # parameters, with their optimizer's state
ENDING_SECONDS = 1.0  # the sample and the plot
LONG_TEXT = 10**8  # bytes, past which the rule chooses the same tokenizer


def rows_an_epoch(data: Dataset) -> int:
    return max(1, (len(data.tokens) - 1) // data.context if data.examples is None else len(data.examples))


def steps_of(epochs: float, data: Dataset, recipe: Recipe) -> int:
    return math.ceil(epochs * rows_an_epoch(data) / (recipe.train.batch_size * recipe.train.accumulate))


def most_epochs(recipe: Recipe) -> int:
    return rule.FINE_TUNING_EPOCHS if "init" in recipe.model else rule.MOST_EPOCHS


class Planner:
    """It chooses in three stages, since the tokens follow from the tokenizer and a step's time from the model."""

    def __init__(self, recipe: Recipe, minutes: float, epochs: float | None, started: float, world: World) -> None:
        self.given, self.seconds, self.started, self.world = recipe.given_keys(), 60 * minutes, started, world
        self.epochs = epochs
        self.chosen: dict[str, Any] = {}
        self.flops = self.step_seconds = 0.0
        self.remarks: list[str] = []

    def measure(self, device: str, dtype: str | None) -> None:
        """The FLOPs that all ranks together can spend."""
        self.flops = float(self.world.sum([timing.flops_a_second(device, dtype)])[0]) * EFFICIENCY * self.seconds

    def filled(self, recipe: Recipe, choices: dict[str, Any]) -> Recipe:
        choices = {key: value for key, value in choices.items() if key not in self.given}
        self.chosen |= choices
        return recipe.replace(choices)

    def chooses_tokenizer(self, recipe: Recipe) -> bool:
        """For a new model. A preset with GPT-2's vocabulary keeps GPT-2's tokenizer."""
        if recipe.data.tokenizer is None and recipe.model.get("vocab_size") == 256:
            return False
        if recipe.data.tokenizer is None and "preset" in recipe.model and not recipe.data.vocab_size:
            return building.default_tokenizer(recipe) == "byte"
        return recipe.data.tokenizer in (None, "bpe")

    def with_tokenizer(self, recipe: Recipe, text: Text) -> Recipe:
        size = 0
        for block in (block for document in text.documents() for block in document):
            if (size := size + len(block.encode())) > LONG_TEXT:
                break
        vocab_size = recipe.model.get("vocab_size") or rule.vocab_size(size, self.flops)
        share = rule.vocab_sample_bytes(self.seconds) / max(1, size, text.size if size > LONG_TEXT else 0)
        sample = {"data.vocab_sample": float(f"{share:.1e}")} if share < 0.8 else {}
        return self.filled(recipe, {"data.tokenizer": "bpe", "data.vocab_size": vocab_size, **sample})

    def with_settings(self, recipe: Recipe, corpus: Corpus, model: Any) -> Recipe:
        """All but the steps. `model` is None if one is yet to be built."""
        tokens = len(corpus.tokens)
        if model is None:
            assert corpus.tokenizer is not None
            recipe = self._with_new_model(recipe, corpus)
            config = building.find_preset(recipe)[1]
            width, layers = getattr(config, "embed_dim", 128), getattr(config, "num_layers", 4)
            parameters = width * (12 * layers * width + corpus.tokenizer.vocab_size)
        else:
            parameters = model.num_parameters()
        trained = self.flops / (6 * parameters)  # tokens, by the usual count of FLOPs
        if model is None:
            recipe = self._with_optimizer(recipe, corpus, trained)
        elif "init" in recipe.model:
            context = building.resolve(recipe, model, False, corpus.longest_example).train.context
            row = _tokens_a_row(corpus, context or 1)
            recipe = self.filled(recipe, rule.fine_tuning(min(trained, tokens) / row))
        if corpus.held_out is None and not recipe.data.held_out_text and HELD_OUT_TO_TRAINED * trained < tokens / 10:
            share = max(HELD_OUT_TO_TRAINED * trained, 512) / tokens
            recipe = self.filled(recipe, {"data.held_out": min(0.1, float(f"{share:.1e}"))})
        return recipe

    def _with_new_model(self, recipe: Recipe, corpus: Corpus) -> Recipe:
        """A preset that the user names keeps its size. A field that the rule's family lacks asks for a GPT-2."""
        tokens = len(corpus.tokens)
        if "preset" not in recipe.model:
            fields = {field.name for field in dataclasses.fields(presets()[rule.FAMILY["model.preset"]][1])}
            fits = fields.issuperset(building.config_changes(recipe))
            recipe = self.filled(recipe, rule.FAMILY if fits else {"model.preset": building.DEFAULT_PRESET})
            width, layers = rule.shape(tokens, self.flops)
            heads = _heads(recipe.model, width)
            shape = {"embed_dim": -(-width // (2 * heads)) * 2 * heads, "num_layers": layers, "num_heads": heads}
            shape |= {"num_kv_heads": heads} if fits else {}
            recipe = self.filled(recipe, {f"model.{name}": value for name, value in shape.items()})
            if "max_seq_len" not in recipe.model:
                context = max(rule.context(tokens, self.flops), _context_for_examples(corpus))
                recipe = self.filled(recipe, {"train.context": context})
        row = _tokens_a_row(corpus, recipe.train.context or building.find_preset(recipe)[1].max_seq_len)
        rows = max(self.world.size, rule.tokens_a_step(tokens, self.flops) // row // recipe.train.accumulate)
        return self.filled(recipe, {"train.batch_size": rows})

    def _with_optimizer(self, recipe: Recipe, corpus: Corpus, trained: float) -> Recipe:
        config, settings, tokens = building.find_preset(recipe)[1], recipe.train, len(corpus.tokens)
        row = _tokens_a_row(corpus, settings.context or config.max_seq_len)
        a_step = settings.batch_size * settings.accumulate * row
        epochs = self.epochs or (settings.steps * a_step if "train.steps" in self.given else trained) / tokens
        choices = rule.SCHEDULE | rule.regularization(epochs, tokens / a_step)
        # The rule's rates go together, and only with Muon. A user's rate is meant for all weights.
        if "optimizer.lr" not in self.given and ("optimizer.name" not in self.given or recipe.optimizer.name == "muon"):
            choices |= rule.rates(tied := getattr(config, "tie_embeddings", True))
            if not tied and self.chosen.get("model.preset") == rule.FAMILY["model.preset"]:
                choices["model.embedding_std"] = rule.EMBEDDING_STD
        if not hasattr(config, "dropout"):
            del choices["model.dropout"]
        return self.filled(recipe, {"optimizer.name": "muon", **choices})

    def with_steps(self, recipe: Recipe, model: Any, sets: tuple[Dataset, Dataset]) -> Recipe:
        """As many steps as the time that is left allows, or as the text can feed."""
        training, held_out = sets
        steps = steps_of(self.epochs, training, recipe) if self.epochs else recipe.train.steps
        allowance = min(0.04 * self.seconds, 10)
        seconds = timing.seconds_a_step(model, training, recipe, self.world, allowance)
        self.step_seconds, spent = self.world.from_first(lambda: (seconds, time.monotonic() - self.started))
        settings = recipe.train
        tokens = count_targets(training.training_spans(0, 0, settings.batch_size)) * settings.accumulate
        a_token = self.step_seconds / max(1, tokens) / 3  # to evaluate, which needs no backward pass
        saving, held = model.num_parameters() / SAVED_A_SECOND, count_targets(held_out.evaluation_spans())
        a_look = saving + a_token * min(held, settings.eval_tokens)
        looks = int(min(0.03 * self.seconds / a_look, _looks(self.seconds)))
        left = self.seconds - spent - looks * a_look - saving - a_token * held - ENDING_SECONDS
        if not self.epochs and "train.steps" not in self.given:
            if left < self.seconds / 3:
                self.remarks.append("Getting ready and evaluating take most of the time, so the run may take longer.")
            steps = max(1, int(max(left, self.seconds / 3) / self.step_seconds))
            if (most := steps_of(most_epochs(recipe), training, recipe)) < steps:
                self.remarks.append("The run ends early, since more steps on this little text would only overfit.")
                steps = most
        every = -(-steps // (min(looks, _looks(steps * self.step_seconds)) + 1))
        cadence = {"train.eval_every": every, "train.save_every": every, "train.sample_every": 0}
        return self.filled(recipe, {"train.steps": steps, **cadence})

    def describe(self, recipe: Recipe) -> str:
        """What it chose, as the keys that --set takes."""
        lines = [
            f"Plan:  the steps take about {duration(recipe.train.steps * self.step_seconds)}. {' '.join(self.remarks)}"
        ]
        for table in ("data", "model", "optimizer", "schedule", "train"):
            if keys := [key for key in self.chosen if key.startswith(f"{table}.")]:
                values = (f"{key.partition('.')[2]}={json.dumps(self.chosen[key])}" for key in keys)
                lines.append(f"       [{table}] {' '.join(values)}")
        return "\n".join(line.rstrip() for line in lines)


def _looks(seconds: float) -> int:
    """How often a run of this length evaluates and saves along the way."""
    return max(7, int(seconds / 300))


def _context_for_examples(corpus: Corpus) -> int:
    """One that nearly all examples fit in, or 0 for running text."""
    if corpus.examples is None:
        return 0
    return rule.context_for_examples(float(np.percentile(corpus.examples[:, 2] - corpus.examples[:, 0], 99)))


def _tokens_a_row(corpus: Corpus, context: int) -> int:
    return context if corpus.examples is None else min(context, len(corpus.tokens) // len(corpus.examples))


def _heads(given: dict[str, Any], width: int) -> int:
    """Heads of about the rule's size, that suit whichever of the width and the heads the user has fixed."""
    if isinstance(given.get("num_heads"), int) and given["num_heads"] > 0:
        return int(given["num_heads"])
    fixed, group = given.get("embed_dim"), given.get("num_kv_heads")
    group = group if isinstance(group, int) and group > 0 else 1
    if not isinstance(fixed, int):
        return max(1, width // rule.HEAD_SIZE // group) * group
    fitting = (heads for heads in range(min(fixed // rule.HEAD_SIZE, 256), 0, -1) if fixed % (2 * heads) == 0)
    return next((heads for heads in fitting if heads % group == 0), group)
