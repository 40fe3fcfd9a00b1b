"""From a recipe's [model] table to a model, and the settings that depend on the model."""

from typing import Any

from tinygrad_gpt import nn
from tinygrad_gpt.backend import random
from tinygrad_gpt.models import load_model
from tinygrad_gpt.models.config import fields_of, fits_json, replaced, setting, unknown_name
from tinygrad_gpt.models.registry import families, presets
from tinygrad_gpt.text import Tokenizer, load_tokenizer
from tinygrad_gpt.text.tokenizer import LEARNED, ending_with
from tinygrad_gpt.training.data import GPT2_TOKENIZER, same_tokens
from tinygrad_gpt.training.recipe import MODEL_KEYS, OWN_MODEL, Recipe
from tinygrad_gpt.training.recipe.settings import DataSettings

DEFAULT_PRESET = "mini"
DEFAULT_CONTEXT = 64  # for a model that states none
FINE_TUNING_CONTEXT = 256  # unless an example needs more
GPT2_VOCAB_SIZE = 50257


def config_changes(recipe: Recipe) -> dict[str, Any]:
    return {key: value for key, value in recipe.model.items() if key not in MODEL_KEYS}


def load_initial(recipe: Recipe) -> Any:
    if "preset" in recipe.model:
        raise ValueError(f"--init {recipe.model['init']} and --preset {recipe.model['preset']} conflict; give one")
    model = load_model(recipe.model["init"], **config_changes(recipe))
    is_adapted = any(isinstance(module, nn.LoRALinear) for module in model.modules())  # and then its base is frozen
    return nn.merged_lora(model).requires_grad_(True) if is_adapted else model


def find_preset(recipe: Recipe) -> tuple[Any, Any]:
    """By its own name, or as FAMILY/PRESET, which reaches an inherited one. FAMILY alone is that family's first."""
    name, known = recipe.model.get("preset", DEFAULT_PRESET), presets()
    family, _, preset = name.partition("/")
    if name in known:
        model_class, config = known[name]
    elif family in families and (own := getattr(families[family].model_class, "presets", None)):
        if preset and preset not in own:
            raise unknown_name(f"{family} preset", preset, own)
        model_class, config = families[family].model_class, own[preset or next(iter(own))]
    elif family in families:
        raise ValueError(f"{family} has no presets; give its class one, as in `presets = {{'tiny': ItsConfig()}}`")
    else:
        message = str(unknown_name("preset", name, known))
        raise ValueError(f"{message}{'' if message.endswith('?') else '.'} {OWN_MODEL}")
    return model_class, replaced(config, config_changes(recipe), model_class)


def default_tokenizer(recipe: Recipe) -> str:
    """For a new model: GPT-2's if it has GPT-2's vocabulary, and bytes otherwise."""
    return GPT2_TOKENIZER if find_preset(recipe)[1].vocab_size == GPT2_VOCAB_SIZE else "byte"


def new_model(recipe: Recipe, tokenizer: Tokenizer) -> Any:
    """The vocabulary and the context follow the tokenizer and the run, unless [model] fixes them."""
    model_class, config = find_preset(recipe)
    fitted = {"vocab_size": tokenizer.vocab_size, "max_seq_len": recipe.train.context or config.max_seq_len}
    with random.seeded(recipe.train.seed):
        return model_class(replaced(config, {**fitted, **config_changes(recipe)}))


def tokenizer_for(
    model: nn.Module, given: Tokenizer | None = None, data: DataSettings | None = None
) -> Tokenizer | None:
    """The one that is given, named or the model's, if any. Trained weights make sense only with their own.

    It ends a text with the token at which the model stops.
    """
    data = data or DataSettings()
    own, asked = getattr(model, "tokenizer", None), data.tokenizer
    if given is None and asked and asked not in LEARNED:
        given = load_tokenizer(asked)
    if isinstance(own, Tokenizer):
        kind = {"char": "CharTokenizer", "bpe": "Tokenizer"}.get(asked or "")
        if not same_tokens(own, given) if given else kind and (kind != type(own).__name__ or data.vocab_size):
            raise ValueError(
                f"the model's weights belong to its own tokenizer, of {own.vocab_size:,} tokens, and would mean "
                f"nothing with the tokenizer {asked or given!r}; leave out --tokenizer, or train a new model"
            )
        given = own
    return given and ending_with(given, getattr(model, "eos_token_id", None))


def check_vocabulary(model: nn.Module, tokenizer: Tokenizer, pretrained: bool) -> None:
    size = setting(model, "vocab_size")
    if size is None:
        return
    # A vocabulary may be padded to a round size. One far larger than the tokenizer's was trained with another.
    if size < tokenizer.vocab_size or (pretrained and size > 1.1 * tokenizer.vocab_size + 64):
        raise ValueError(
            f"the model has a vocabulary of {size:,} tokens and the tokenizer has {tokenizer.vocab_size:,}; "
            "give the model's own with --tokenizer, or build a model with that vocab_size"
        )


def resolve(recipe: Recipe, model: Any, built_here: bool, longest_example: int = 0) -> Recipe:
    """Fill in the context, the rate, the warm-up and a new model's config, in case the defaults change."""
    limit, fine_tuning = setting(model, "max_seq_len"), "init" in recipe.model
    context = recipe.train.context or limit or recipe.model.get("max_seq_len", DEFAULT_CONTEXT)
    if fine_tuning and not recipe.train.context:
        context = min(context, max(FINE_TUNING_CONTEXT, longest_example))
    if limit and context > limit:
        raise ValueError(f"--context {context} exceeds the model's context of {limit}; use {limit} or less")
    lr = recipe.optimizer.lr
    if lr is None:  # wider models need smaller steps: 3e-3 for mini, 5e-4 for GPT-2 Small
        from_scratch = float(f"{3e-3 * 128 / max(128, setting(model, 'embed_dim') or 128):.1e}")
        lr = 1e-3 if "lora" in recipe.model else 1e-4 if fine_tuning else from_scratch
    warmup = recipe.train.steps // 20 if recipe.schedule.warmup_steps is None else recipe.schedule.warmup_steps
    # Whole keys, since a user's config may have a field of any name.
    resolved = recipe.replace({"train.context": context, "optimizer.lr": lr, "schedule.warmup_steps": warmup})
    if built_here and not fine_tuning:
        fields = {name: x for name, x in fields_of(model.config).items() if x is not None and fits_json(x)}
        resolved.model = {"preset": DEFAULT_PRESET, **recipe.model, **fields}
    return resolved


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
