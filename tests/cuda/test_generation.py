"""Decoding on the CUDA path: one recorded graph, with the position and the sampling on the device."""

import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cuda.models import FAMILIES, built
from tinygrad_gpt import KernelWarning, Tensor, profile
from tinygrad_gpt.backend import as_dtype, to_numpy
from tinygrad_gpt.generation import Sampler
from tinygrad_gpt.generation.sampling import log_probability
from tinygrad_gpt.kernels.cuda.graphs import Graph
from tinygrad_gpt.kernels.decoding import kept_steps, rules_of, sample_next
from tinygrad_gpt.models import GPT2
from tinygrad_gpt.text import load_tokenizer

pytestmark = pytest.mark.usefixtures("cupy")
PROMPTS = [[1, 2, 3], [9], [4, 5, 6, 7, 8, 9, 10]]


def assert_same(ours, theirs):
    for first, second in zip(ours, theirs, strict=True):
        assert (first.ids, first.stop_reason) == (second.ids, second.stop_reason)
        np.testing.assert_allclose(first.log_probs, second.log_probs, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_that_slide_and_stop_come_out_as_on_the_cpu(family):
    on_gpu, on_cpu = (built(family, device, max_seq_len=24) for device in ("cuda", "cpu"))
    options = {"max_new_tokens": 28, "seed": 0, "details": True, "top_k": 20}
    options["stop_tokens"] = [on_cpu.generate(PROMPTS, **options)[1].new_ids[5]]
    assert_same(on_gpu.generate(PROMPTS, **options), on_cpu.generate(PROMPTS, **options))


@pytest.mark.parametrize(
    "rules",
    [{"temperature": 0}, {"top_p": 0.7, "min_p": 0.1}, {"repetition_penalty": 1.5}, {"use_cache": False, "top_k": 9}],
    ids=str,
)
def test_each_rule_gives_the_cpus_tokens(rules):
    models = (built("gpt2", device, num_layers=1) for device in ("cuda", "cpu"))
    assert_same(*(model.generate(PROMPTS[:2], 10, seed=1, details=True, **rules) for model in models))


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_bfloat16_model_replays_one_graph_and_seldom_waits(card, family, quantized):
    model = built(family, "cuda", "bfloat16", num_layers=1)
    model = model.quantize() if quantized else model
    with profile():  # which launches each step from Python, and samples on the host
        expected = model.generate([1, 2], 33, seed=0)
    model.generate([1], 8)  # the first-use checks wait
    waits = []
    for count in (17, 33):
        card.reset()
        assert list(model.stream([1, 2], count, seed=0)) == expected[2 : 2 + count]
        waits.append(card.waits)
    assert card.launched["graph"] == card.launched["sample_next"] == 32  # the first call's recording serves
    assert card.launched["few_rows_int8" if quantized else "few_rows"] and not card.launched["cublas"]
    assert waits[1] - waits[0] == 1 and card.launched["upload"] < 16  # one wait for 16 tokens, and no upload for each


def test_int8_gives_the_cpus_tokens():
    assert_same(*(built("gpt2", x).quantize().generate(PROMPTS, 9, seed=0, details=True) for x in ("cuda", "cpu")))


def test_a_model_that_reads_from_the_gpu():
    class Curious(GPT2):
        cache_safe = True

        def features(self, ids, positions, mask, cache):
            return super().features(ids, positions, mask, cache) * (1 + positions.max().item())

    model = Curious(built("gpt2", "cpu", num_layers=1).config)
    expected = model.generate([1], 10, seed=0)
    assert model.to("cuda").generate([1], 10, seed=0) == expected


@pytest.mark.parametrize("fault", ["raises", "is wrong"])
def test_a_graph_that_fails_gives_a_warning_and_plain_steps(fault, card, monkeypatch):
    monkeypatch.setattr(Graph, "launch", (lambda _: None) if fault == "is wrong" else Graph.launch)
    monkeypatch.setattr(Graph, "__enter__", (lambda _: 1 / 0) if fault == "raises" else Graph.__enter__)
    expected = built("gpt2", "cpu", num_layers=1).generate([1], 10, seed=0)
    with pytest.warns(KernelWarning, match="as a CUDA graph"):
        assert built("gpt2", "cuda", num_layers=1).generate([1], 10, seed=0) == expected


def test_hooks_see_every_step():
    model, calls = built("gpt2", "cuda", num_layers=1), []
    model.norm.register_forward_hook(lambda *call: calls.append(call))
    model.generate([1], 10)
    assert len(calls) == 10


def test_logits_that_turn_nan_on_the_device_raise():
    model = built("gpt2", "cuda", num_layers=1)
    model.position_embedding.weight.data[4] = np.nan
    with pytest.raises(ValueError, match="no token can be chosen"):
        model.generate([1], 10)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_sampling_kernel_follows_the_rules(dtype, cupy):
    @given(
        size=st.sampled_from([1, 2, 33, 1500, 2048]),
        temperature=st.sampled_from([0, 1e-40, 0.5, 1, 3]),
        top_k=st.sampled_from([None, 1, 2, 40, 10**12]),
        top_p=st.sampled_from([None, 1e-9, 0.3, 0.95, 1]),
        known_tokens=st.sampled_from([None, 1, 30]),
        min_p=st.sampled_from([None, 0.05, 1]),
    )
    def check(size, **rules):
        rng = np.random.default_rng(size)
        logits = (rng.standard_normal((3, size)) * 3).round(1).astype(as_dtype(dtype))
        logits[:, 1::7] = -np.inf
        draws = np.array([[0], [0.37], [0.81]], np.float32)
        state = [Tensor(x, device="cuda").data for x in (logits, [[0]] * 3, [[0]] * 3, draws, np.zeros((3, 1, 2)))]
        sample_next(*state, cupy.asarray(rules_of(Sampler(**rules))))
        for row, (draw,), ((token, log_prob),) in zip(
            logits.astype(np.float32), draws, to_numpy(state[4]), strict=True
        ):
            assert token == Sampler(**rules).token_at(float(draw), row)
            assert log_prob == pytest.approx(log_probability(row, int(token)), abs=1e-4)

    check()


def test_a_kept_recording_serves_one_call_at_a_time_and_dies_with_its_model():
    on_gpu, on_cpu = (built("gpt2", device, num_layers=1) for device in ("cuda", "cpu"))
    on_gpu.generate([7, 8, 9], 8)
    first, second = (on_gpu.stream([token], 18, seed=0) for token in (1, 2))
    expected = [on_cpu.generate([token], 18, seed=0)[1:] for token in (1, 2)]
    assert list(zip(first, second, strict=True)) == list(zip(*expected, strict=True))
    for model in (on_gpu, on_cpu):
        model.blocks[0].attention_norm.eps = 10.0
    assert on_gpu.generate([1], 9, seed=0) == on_cpu.generate([1], 9, seed=0)
    watchers = weakref.ref(on_gpu), weakref.ref(kept_steps[on_gpu])
    del on_gpu, first, second
    assert [watcher() for watcher in watchers] == [None, None]


def test_a_padded_vocabulary_is_sampled_on_the_device(card):
    on_gpu, on_cpu = (built("gpt2", device, num_layers=1, vocab_size=600) for device in ("cuda", "cpu"))
    on_gpu.tokenizer = on_cpu.tokenizer = load_tokenizer("byte")
    options = {"seed": 0, "details": True, "top_p": 0.9, "stop_tokens": ()}
    assert_same(on_gpu.generate([[1]], 17, **options), on_cpu.generate([[1]], 17, **options))
    card.reset()
    assert max(on_gpu.generate([1], 17, stop_tokens=())) < 256 and card.waits < 8
