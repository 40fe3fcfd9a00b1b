"""LanguageModel: all that a model gets once it can turn ids into logits."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from tinygrad_gpt import nn
from tinygrad_gpt.backend import is_float
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.generation import request
from tinygrad_gpt.models import folders
from tinygrad_gpt.models.config import replaced, setting, unknown_name
from tinygrad_gpt.models.metadata import Metadata
from tinygrad_gpt.models.quantized import NO_TRAINING, QUANTIZERS, Int8Weight
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.attention import SelfAttention
from tinygrad_gpt.nn.cache import positions_in, positions_of
from tinygrad_gpt.nn.functional.attention import Documents
from tinygrad_gpt.nn.functional.layers import as_ids
from tinygrad_gpt.nn.functional.losses import IGNORE_INDEX
from tinygrad_gpt.nn.history import LooksBack, kept_in
from tinygrad_gpt.tensor import Operand, Tensor, concatenate, pad, where
from tinygrad_gpt.tensor.operation import shortcut
from tinygrad_gpt.text import Tokenizer
from tinygrad_gpt.text.sources import Source

Layer = TypeVar("Layer", bound=nn.Module)


def _as_real(mask: Any, shape: tuple[int, ...]) -> Any:
    mask = np.atleast_2d(mask)
    if mask.shape != shape or not np.isin(mask, (0, 1)).all():
        raise ValueError(f"the mask must hold True or False for each of {shape} ids; got {mask.dtype} of {mask.shape}")
    return mask.astype(bool)


def _check_looking_back(kind: str, real: Any, documents: Operand | None) -> None:
    """Such a layer takes the tokens in front of one as they come, whatever they are."""
    if documents is not None:
        raise ValueError(f"a {kind} would look from one document into the next; give each its own row")
    if (real[:, 1:] & ~real[:, :-1]).any():
        raise ValueError(f"a {kind} would look back at padding; put the padding at the end of each row")


def _positions_by_document(documents: Any, shape: tuple[int, ...], real: Any, in_cache: Any) -> Any:
    if in_cache is None and documents.shape == shape:
        return positions_in(documents, real)
    if in_cache is not None and documents.shape[:-1] == shape[:1] and documents.shape[1] > in_cache.max():
        return np.take_along_axis(positions_in(documents, None), in_cache, 1)
    raise ValueError(
        f"documents must hold an id for each of {shape} tokens, and first for those in the cache if there is one; "
        f"got {documents.shape}"
    )


@shortcut
def next_token_loss(model: "LanguageModel", ids: Tensor, targets: Tensor, given: dict[str, Operand]) -> Tensor:
    """The fast half joins an untouched head to the loss, so that the logits are held only once."""
    return F.cross_entropy(model(ids, **given), targets, axis=-1)


class LanguageModel(nn.Module):
    """A subclass takes a dataclass `config` that has `vocab_size` and `max_seq_len`, and keeps it as `self.config`.

    It then writes either `forward(ids)`, or `features` and a `head`. The second way brings padding masks and the
    fused loss, and with `cache_shape` the KV cache.
    """

    config: Any = None
    presets: ClassVar[Mapping[str, Any]] = {}  # configs by name
    head: nn.Module
    tokenizer: Tokenizer | None = None
    quantized: str | None = None  # what `quantize` was given
    bos_token_id: int | None = None  # what an empty prompt starts from; if None, the end-of-text token
    _eos_token_ids: tuple[int, ...] = ()
    _metadata = Metadata()

    def features(self, ids: Tensor, positions: Tensor, mask: Tensor | None, cache: nn.KVCache | None) -> Tensor:
        """(batch, time) ids and positions -> (batch, time, width). Pass `mask` and `cache[layer]` on to attention."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward() method, or features() and a head")

    def cache_shape(self) -> tuple[int, int, int]:
        """(layers, heads of keys and values, head size), or three zeros to let each layer make room for itself."""
        raise NotImplementedError(f"{type(self).__name__} has no KV cache; give it a cache_shape() method")

    # Running it

    def forward(
        self,
        ids: Operand,
        *,
        cache: nn.KVCache | None = None,
        mask: Operand | None = None,
        documents: Operand | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """(batch, time) -> logits (batch, time, vocab). One flat list of ids is a batch of one.

        `mask` is (batch, time), and False for padding. `last_only` keeps just each row's last real token.
        `documents` gives each token the id of its text, where several are packed into a row. Each is then read alone.
        """
        with nullcontext() if cache is None else cache.undone_on_error():
            x, real = self._features_of(ids, cache, mask, documents)
            if last_only and x.shape[1] > 1:
                x = x[:, -1:] if real is None else x[np.arange(len(x)), positions_of(real).argmax(axis=1)][:, None]
            logits: Tensor = self.head(x)
        return logits

    def hidden_states(
        self,
        ids: Operand,
        *,
        cache: nn.KVCache | None = None,
        mask: Operand | None = None,
        documents: Operand | None = None,
    ) -> Tensor:
        """(batch, time) -> (batch, time, width): what the head reads. The options are those of `forward`."""
        with nullcontext() if cache is None else cache.undone_on_error():
            return self._features_of(ids, cache, mask, documents)[0]

    def loss(
        self,
        ids: Operand,
        targets: Operand,
        *,
        mask: Operand | None = None,
        documents: Operand | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """Cross-entropy. `targets` are the ids already shifted by one, with -100 where there is none.

        Padding, where `mask` is False, has no target either. `reduction` may also be "sum", or "none" for the loss of
        each token, (batch, time), which is 0 where there is no target.
        """
        ids, targets = self._as_batch(ids), self._as_batch(targets, "target", ignore=IGNORE_INDEX)
        if ids.shape != targets.shape:
            raise ValueError(f"ids of shape {ids.shape} need targets of that shape; got {targets.shape}")
        if mask is not None and (real := Tensor(mask, dtype=bool, device=ids.device)).size == ids.size:
            targets = where(real.reshape(ids.shape), targets, IGNORE_INDEX)
        given = {name: value for name, value in (("mask", mask), ("documents", documents)) if value is not None}
        if reduction != "mean":
            return F.cross_entropy(self(ids, **given), targets, axis=-1, reduction=reduction)
        loss: Tensor = next_token_loss(self, ids, targets, given)
        return loss

    def new_cache(self, batch_size: int = 1, capacity: int | None = None) -> nn.KVCache:
        """Room for `capacity` tokens a row: the whole context by default."""
        (layers, heads, head_dim), most = self.cache_shape(), self.config.max_seq_len
        capacity = most if capacity is None else min(capacity, most)
        if any(layer.window for layer in self._layers(SelfAttention)):
            heads = head_dim = 0  # each layer takes what it needs, and one with a window takes less
        cache = nn.KVCache(layers, batch_size, heads, capacity, head_dim, dtype=self.dtype, device=self.device)
        cache.rings.update((0, 0) for _ in self._layers(nn.RecurrentState))  # known before its first pass
        return cache

    def _layers(self, kind: type[Layer]) -> list[Layer]:
        return [module for module in self.modules() if isinstance(module, kind)]

    def _as_batch(self, values: Operand, what: str = "token id", ignore: int | None = None) -> Tensor:
        limit = getattr(self.config, "vocab_size", None) or 2**63 - 1
        ids = as_ids(values, limit, self.device, what=what, ignore=ignore)
        if ids.ndim not in (1, 2) or not ids.size:
            raise ValueError(f"{what}s must have shape (batch, time) or (time,), and not be empty; got {ids.shape}")
        return ids if ids.ndim == 2 else ids[None]

    def _features_of(
        self, ids: Operand, cache: nn.KVCache | None, mask: Operand | None, documents: Operand | None = None
    ) -> tuple[Tensor, Any]:
        ids = self._as_batch(ids)
        batch, time = ids.shape
        real = None if mask is None else _as_real(mask.numpy() if isinstance(mask, Tensor) else mask, ids.shape)
        if (documents is not None or (real is not None and time > 1)) and (looking := self._layers(LooksBack)):
            _check_looking_back(type(looking[0]).__name__, real, documents)
        attention_mask: Any = None
        if cache is not None:
            layers, heads, head_dim = self.cache_shape()
            if cache.keys.shape not in [(layers, batch, n * heads, cache.capacity, n * head_dim) for n in (0, 1)]:
                raise ValueError(
                    f"a cache of (layers, batch, heads, capacity, head size) = {cache.keys.shape} does not fit this "
                    f"model and a batch of {batch}; make one with new_cache(batch_size={batch})"
                )
            if real is not None and (real[:, :1] != real).any() and self._layers(nn.RecurrentState):
                return self._row_by_row(ids, cache, real), real
            positions = cache.advance(time, real)
        elif time > self.config.max_seq_len and documents is None:
            raise ValueError(f"{time} tokens exceed the context of {self.config.max_seq_len}; pass a shorter window")
        elif real is None:
            positions = np.arange(time)[None]
        else:
            positions, attention_mask = positions_of(real), Tensor(real, device=ids.device)[:, None, None]
        if documents is not None:
            owners = as_ids(documents, 2**63 - 1, "cpu", what="document id")
            owners = owners if owners.ndim == 2 else owners[None]
            positions = _positions_by_document(owners.numpy(), ids.shape, real, cache and positions)
            if cache is None and (longest := positions.max() + 1) > self.config.max_seq_len:
                raise ValueError(f"a document of {longest} tokens exceeds the context of {self.config.max_seq_len}")
            attention_mask = Documents(owners.to(ids.device), attention_mask)
        # Padding may have any position.
        placed = positions.maximum(0) if isinstance(positions, Tensor) else Tensor(positions.clip(0), device=ids.device)
        with kept_in(cache) if cache or context().history else nullcontext():
            return self.features(ids, placed, attention_mask, cache), real

    def _row_by_row(self, ids: Tensor, cache: nn.KVCache, real: Any) -> Tensor:
        """Each without its padding, which would get into the state that it ends in."""
        rows = []
        for row, count in enumerate(real.sum(axis=1).clip(1).tolist()):
            x, _ = self._features_of(ids[row, :count], cache.row(row), real[row, :count])
            rows.append(pad(x, ((0, 0), (0, ids.shape[1] - count), (0, 0))))
        return concatenate(rows)

    # Generating

    def generate(self, prompt: Operand, max_new_tokens: int = 100, **options: Any) -> Any:
        """The prompt's ids and up to `max_new_tokens` more. A list of prompts gives a list of lists.

        temperature, top_k, top_p, min_p, repetition_penalty, logits_rule: see `Sampler`
        seed: makes the draws repeatable
        use_cache: False reads the whole window again for every token
        speculate: on the CPU, one prompt's next tokens are guessed from the text so far, and several guesses are
            checked in one pass. The tokens are the same as with False, which takes a pass for each
        slide: how many old tokens to drop when the context is full; a quarter of it by default
        truncate: drop the start of a prompt that does not fit in the context, which is otherwise an error
        stop_tokens: ids that end a row, and are kept; the model's end tokens by default
        stop: strings that end a row
        details: give a `Generation` in place of each list
        """
        prompts, is_batch = request.as_prompts(prompt)
        results, steps = request.start(self, prompts, max_new_tokens, None, False, **self.sampling | options)
        for _ in steps:
            pass
        outputs = results if options.get("details") else [result.ids for result in results]
        return outputs if is_batch else outputs[0]

    def stream(self, prompt: Operand, max_new_tokens: int = 100, **options: Any) -> Iterator[int]:
        """Yield each new id of one prompt as it comes. The options are those of `generate`."""
        prompts, _ = request.as_prompts(prompt)
        if len(prompts) != 1:
            raise ValueError(f"stream takes one prompt, and got {len(prompts)}; generate takes a batch")
        if options.get("details"):
            raise TypeError("stream yields ids alone; generate(..., details=True) gives the details")
        (result,), steps = request.start(self, prompts, max_new_tokens, **self.sampling | options)
        return (result.new_ids[-1] for _ in steps)

    def quantize(self, kind: str = "int8") -> Self:
        """Swap the weights for narrower ones, in place. The model is then for inference only.

        With "bfloat16" it still computes in float32, so a model that was published in bfloat16 loses nothing.
        """
        if kind not in QUANTIZERS:
            raise ValueError(f"unknown quantization {kind!r}; use {' or '.join(map(repr, QUANTIZERS))}")
        if self.quantized not in (None, kind):
            raise ValueError(f"the weights are {self.quantized} already; load the model again to make them {kind}")
        self.replace_modules({adapter: adapter.merged() for adapter in self._layers(nn.LoRALinear)})
        QUANTIZERS[kind](self.eval())
        self.quantized = kind
        return self

    def train(self, mode: bool = True) -> Self:
        if mode and self.quantized:
            raise RuntimeError(NO_TRAINING)
        return super().train(mode)

    # Facts about it

    def num_parameters(self) -> int:
        return super().num_parameters() + sum(weight.values.size for weight in self._layers(Int8Weight))

    def setting(self, name: str) -> Any:
        return setting(self, name)

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling settings that came with the model, which are the defaults of `generate`."""
        return self._metadata.sampling

    @property
    def eos_token_ids(self) -> list[int]:
        """Every token at which a text ends."""
        return [] if self.eos_token_id is None else [self.eos_token_id, *self._eos_token_ids[1:]]

    @property
    def eos_token_id(self) -> int | None:
        """The first of them: the one that was set or loaded, or else the tokenizer's. Assign an id, or a list."""
        return next(iter(self._eos_token_ids), self.tokenizer.eos_token_id if self.tokenizer else None)

    @eos_token_id.setter
    def eos_token_id(self, token: int | Sequence[int] | None) -> None:
        self._eos_token_ids = () if token is None else tuple(np.atleast_1d(token).tolist())

    @property
    def device(self) -> str:
        return next((member.device for _, member in self._walk() if isinstance(member, Tensor)), "cpu")

    @property
    def dtype(self) -> np.dtype[Any]:
        """The one that it computes in."""
        floats = (x for _, x in self._walk() if isinstance(x, Tensor) and is_float(x.dtype))
        return next((x.dtype for x in floats if not (self.quantized and x.ndim == 2)), np.dtype(np.float32))

    # Making and keeping it

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> Self:
        if name not in cls.presets:
            raise unknown_name(f"{cls.__name__} preset", name, cls.presets)
        return cls(replaced(cls.presets[name], overrides, cls))  # type: ignore[call-arg]

    @classmethod
    def from_pretrained(cls, source: Source, *, revision: str | None = None, **overrides: Any) -> Self:
        """From a hub id, a model folder or a run folder, in eval mode. Overrides change the config: `dropout=0.0`."""
        model: Self = folders.load_as(cls, source, revision, overrides)
        return model

    def save_pretrained(self, folder: Source, tokenizer: Tokenizer | None = None) -> None:
        """Write a model folder, with `tokenizer` or else the model's own. LoRA adapters are merged in."""
        if self.quantized:
            raise RuntimeError(NO_TRAINING)
        folders.save(self, folder, tokenizer or self.tokenizer)
