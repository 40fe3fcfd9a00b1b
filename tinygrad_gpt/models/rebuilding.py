"""What is saved is the model that ran: a folder's config is built again, and compared with the model in hand."""

import contextlib
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt import nn
from tinygrad_gpt.backend import random, to_numpy, widened
from tinygrad_gpt.backend.context import reference
from tinygrad_gpt.generation.cache_safety import is_library_class
from tinygrad_gpt.models import registry
from tinygrad_gpt.models.config import config_class_of, fields_of, fits_json, replaced, setting
from tinygrad_gpt.models.registry import Family
from tinygrad_gpt.models.weights import Arrays
from tinygrad_gpt.nn.patches import patches, unpatched
from tinygrad_gpt.tensor import no_grad

SAVED_APART = ("config", "tokenizer", "bos_token_id", "_eos_token_ids", "_metadata")
PROBE_TOKENS = 32


def skeleton(model_class: type, fields: dict[str, Any] | None) -> Any:
    """The model with a config of these fields. Its weights take no memory until they are loaded."""
    if fields is not None and not config_class_of(model_class):
        raise TypeError(f"{model_class.__name__} does not name its config's class; annotate `config` with a dataclass")
    with nn.init.skipped():
        return model_class() if fields is None else model_class(config_class_of(model_class)(**fields))


def rebuilt(model: Any) -> tuple[Family, Any, Any]:
    """The family and the config that a folder would be written with, and the skeleton that loading it would build."""
    if (family := registry.family_of(model)) is None:
        raise ValueError(f"no folder could load a {type(model).__name__}; put @register_model('a-name') on the class")
    for name, value in fields_of(config := model.config).items():
        if not fits_json(value):
            raise ValueError(
                f"config.json cannot hold the {type(value).__name__} in the config's field {name}; "
                "use numbers, strings, lists and dicts"
            )
    written, twin = _written_and_read(family, config)
    built = _fields_in_layers(twin)
    if changes := {k: v for k, v in _fields_in_layers(model).items() if v != built.get(k, v) and hasattr(config, k)}:
        written, twin = _written_and_read(family, config := replaced(config, changes))
    return written, config, twin


def _written_and_read(family: Family, config: Any) -> tuple[Family, Any]:
    family = family.for_config(config)
    settings = json.loads(json.dumps(family.format.write_config(family.model_type, config)))
    try:
        return family, skeleton(family.model_class, family.format.read_config(settings, None))
    except TypeError as error:
        raise ValueError(
            f"the config would not load again ({error}); annotate `config` with its own class, whose constructor must "
            "take every field"
        ) from None


def _fields_in_layers(model: nn.Module) -> dict[str, object]:
    """The fields of our configs that can be changed on the layers afterwards."""
    layers, fields = model.modules(), dict[str, object]()
    shared = {"layer_norm_eps": (nn.LayerNorm, "eps"), "norm_eps": (nn.RMSNorm, "eps")}
    for field, (kind, name) in {**shared, "rope_base": (nn.RotaryEmbedding, "base")}.items():
        if len(values := {getattr(layer, name) for layer in layers if isinstance(layer, kind)}) == 1:
            fields[field] = values.pop()
    attention = (layer for layer in layers if isinstance(layer, nn.attention.SelfAttention))
    return fields | {"attention_windows": tuple(layer.window or 0 for layer in attention) or None}


def checked(model: nn.Module) -> tuple[Family, Any]:
    """The family and the config to save. Raises, with the cause, if they would load as another model."""
    with unpatched():
        family, config, twin = rebuilt(model)
    own = dict(model.named_modules())
    for linear, name in nn.lora.adaptable(twin).items():
        if isinstance(adapter := own.get(name), nn.LoRALinear):
            with nn.init.skipped():
                twin.replace_modules({linear: (blank := nn.LoRALinear(linear, len(adapter.lora_a)))})
            blank.scale = adapter.scale
    ours, theirs = _outline(model), _outline(twin)
    lost = [name for name in ours | theirs if ours.get(name) != theirs.get(name)][:1]
    doubtful = [f"{owner.__name__}.{key}" for owner, key in patches()]
    for name, layer in () if lost else twin.named_modules():
        actual, built = _attributes(own[name]), _attributes(layer)
        for key in (key for key in actual | built if actual.get(key) != built.get(key)):
            # An option of ours counts though a short input may not show it. Dropout is off in a loaded model.
            is_option = is_library_class(type(layer)) and key in built and key not in ("p", "dropout", "_hooks")
            place = f"a hook on {name or 'the model'}" if key == "_hooks" else f"{name}.{key}".lstrip(".")
            if name or key not in SAVED_APART:
                (lost if is_option and fits_json(vars(layer)[key]) else doubtful).append(place)
    if lost or (doubtful and (not _same_logits(model, twin) or _has_steering_hook(model, twin))):
        raise ValueError(
            f"{' or '.join((lost or doubtful)[:6])} is not what {type(model).__name__}'s config builds, so it would "
            "load as another model. Undo the change, or make it in the __init__ of a subclass with @register_model"
        )
    return family, config


def _has_steering_hook(model: nn.Module, twin: nn.Module) -> bool:
    """One that has replaced a value may do so for some tokens only, which a small input would miss."""
    pairs = zip(model.modules(), twin.modules(), strict=True)
    added = [handle for own, built in pairs for handle in list(filter(None, own._hooks))[len(built._hooks) :]]
    return any(handle.steers for handle in added)


def _outline(model: nn.Module) -> dict[str, object]:
    shapes = {name: tensor.shape for name, tensor in model.named_state().items()}
    return {**{name: type(module) for name, module in model.named_modules()}, **shapes}


def _attributes(layer: nn.Module) -> dict[str, object]:
    attributes = vars(layer) | {"_hooks": list(filter(None, vars(layer).get("_hooks", ())))}  # a removed one is false
    return {key: _comparable(value) for key, value in attributes.items() if not key.endswith("training")}


def _comparable(value: object) -> object:
    """Layers and weights are in the outline. Any other object that is no plain data equals only itself."""
    if isinstance(value, list | tuple | dict):
        return [_comparable(item) for item in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, nn.Module | nn.Parameter | nn.Buffer):
        return type(value)
    return value if fits_json(value) else id(value)


def _same_logits(model: Any, twin: Any) -> bool:
    """On a small input. The twin takes the model's own weights, and neither keeps what it writes to a Buffer."""
    buffers = {buffer: buffer.numpy() for buffer in model.buffers()}
    state = model.named_state()
    for name, tensor in twin.named_state().items():
        tensor.data = state[name].data
    length = min(PROBE_TOKENS, setting(model, "max_seq_len") or PROBE_TOKENS)
    ids = np.random.default_rng(0).integers(0, setting(model, "vocab_size") or 1, (1, length))

    def logits_of(each: nn.Module) -> NDArray[Any]:
        with (
            reference(),  # or a layer that is watched would be fused with no other, and round in another way
            no_grad(),
            nn.evaluating(),
            random.seeded(0),
            np.errstate(all="ignore"),
            contextlib.ExitStack() as stack,
        ):
            for buffer, values in buffers.items():
                stack.callback(buffer.assign, values)
            return np.asarray(widened(each(ids).numpy()))

    try:
        with unpatched():
            loaded = logits_of(twin.to(model.device, model.dtype))
    except (NotImplementedError, TypeError):  # it has only a loss, or needs more than ids
        return True
    return np.allclose(loaded, logits_of(model), 1e-5, 1e-5, equal_nan=True)


def merged_weights(model: nn.Module, weights: Arrays | None = None) -> Arrays:
    """The model's own, or else `weights`, with its adapters merged in float32, where no update is rounded away."""
    weights = dict(weights or {name: to_numpy(tensor.data) for name, tensor in model.named_state().items()})
    if adapters := {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.LoRALinear)}:
        weights = {name: widened(array) for name, array in weights.items()}
    for name, adapter in adapters.items():
        update = weights.pop(f"{name}.lora_b") @ weights.pop(f"{name}.lora_a") * adapter.scale
        if not nn.lora.is_disabled.get():
            weights[f"{name}.weight"] = weights[f"{name}.weight"] + update
    return weights
