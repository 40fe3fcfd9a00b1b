import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.families import KINDS, tiny
from tinygrad_gpt import nn
from tinygrad_gpt.analysis import Hardware, analyze
from tinygrad_gpt.models import GPT2, GPT2Config, Llama, LlamaConfig
from tinygrad_gpt.nn.transformer import ACTIVATIONS
from tinygrad_gpt.training import Recipe, memory

LLAMA_405B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0},
}


@st.composite
def models(draw):
    size, flag = st.integers(1, 12), st.booleans()
    kv_heads = draw(st.integers(1, 3))
    heads = kv_heads * draw(st.integers(1, 3))
    shared = {
        "num_heads": st.just(heads),
        "embed_dim": st.integers(1, 3).map(lambda half: 2 * half * heads),
        "num_layers": st.integers(1, 3),
        "vocab_size": size,
        "max_seq_len": size,
        "ff_dim": st.none() | size,
    }
    gpt2 = {
        "bias": flag,
        "norm_first": flag,
        "activation": st.sampled_from(list(ACTIVATIONS)),
        "positions": st.sampled_from(["learned", "sinusoidal", "none"]),
    }
    llama = {
        "num_kv_heads": st.sampled_from([None, kv_heads]),
        "head_dim": st.sampled_from([None, 2, 8]),
        "feed_forward": st.sampled_from(["swiglu", "squared_relu"]),
        **dict.fromkeys(("norm_gain", "qk_norm", "tie_embeddings", "zero_init"), flag),
    }
    either = st.builds(GPT2Config, **shared, **gpt2).map(GPT2) | st.builds(LlamaConfig, **shared, **llama).map(Llama)
    return draw(either)


def component_of(name):
    return "norms" if "norm" in name else name.split(".")[2 if name.startswith("blocks") else 0]


@settings(max_examples=150)
@given(models())
def test_the_formulas_count_what_is_built(model):
    analysis, built = analyze(model.config, batch_size=2), {}
    for name, parameter in model.named_parameters():
        built[component_of(name)] = built.get(component_of(name), 0) + parameter.size
    assert {name: count for name, count in analysis.components.items() if count} == built
    assert analysis.parameters == model.num_parameters()
    assert analysis.tying_saves == model.head.weight.size * (model.head.weight is model.token_embedding.weight)
    cache = model.new_cache(batch_size=2)
    assert analysis.kv_cache_bytes == cache.keys.nbytes + cache.values.nbytes
    assert analysis.head_dim == model.cache_shape()[2]


@given(models())
def test_the_trainer_expects_the_same_activations(model):
    analysis, recipe = analyze(model), Recipe().replace(context=model.config.max_seq_len)
    assert analysis.activation_bytes == memory.estimate(model, recipe, 4, recompute=False).per_row
    assert analysis.recomputed_activation_bytes == memory.estimate(model, recipe, 4, recompute=True).per_row


@given(models())
def test_flops_are_those_of_the_linear_layers_and_of_causal_attention(model):
    config, (layers, _, size) = model.config, model.cache_shape()
    products = sum(module.weight.size for module in model.modules() if isinstance(module, nn.Linear))
    pairs = sum(range(1, config.max_seq_len + 1)) / config.max_seq_len
    assert analyze(model).forward_flops_per_token == 2 * products + 4 * layers * config.num_heads * size * pairs


def test_speed_is_bounded_by_the_slower_of_arithmetic_and_memory():
    weights = 12 * 12 * 768**2 + 50257 * 768
    (one,) = analyze("small", hardware=Hardware("x", 1e12, 1e11)).speeds
    assert (one.prefill.limited_by, one.decode.limited_by) == ("compute", "memory")
    assert one.decode.tokens_per_second == pytest.approx(1e11 / (4 * weights + 75_497_472))
    (many,) = analyze("small", hardware=Hardware("x", 1e12, 1e11), batch_size=4096, context=1).speeds
    assert many.decode.limited_by == "compute"
    assert many.decode.tokens_per_second == pytest.approx(1e12 / (2 * weights), rel=1e-3)


@pytest.mark.parametrize(
    ("overrides", "remark"),
    [
        ({"num_heads": 48}, "size 16 are small"),
        ({"num_heads": 2}, "size 384 are large"),
        ({"embed_dim": 780}, "65 is no multiple of 8"),
        ({"num_layers": 96}, "deep and narrow"),
        ({"num_layers": 1}, "wide and shallow"),
        ({"ff_dim": 768}, "1.0 times the width"),
        ({"num_layers": 4}, "vocabulary takes 57%"),
        ({"max_seq_len": 32768}, "KV cache of one full sequence"),
        ({"norm_first": False}, "Post-norm"),
        ({"positions": "none"}, "no positions"),
    ],
)
def test_only_unusual_choices_get_a_remark(overrides, remark):
    assert analyze("small", vocab_size=50304).remarks == []
    assert remark in " ".join(analyze("small", **overrides).remarks)


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_needs_only_its_config(kind, tmp_path):
    model = tiny(kind)
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert analyze(tmp_path).parameters == analyze(tmp_path / "config.json").parameters == model.num_parameters()


def test_sizes_that_a_file_spells_out_follow_an_override(tmp_path):
    tiny("llama", num_kv_heads=4).save_pretrained(tmp_path)
    analysis = analyze(tmp_path, num_heads=2)
    assert (analysis.head_dim, analysis.kv_heads) == (8, 2)


def test_a_huge_model_allocates_nothing(tmp_path):
    (tmp_path / "405b.json").write_text(json.dumps(LLAMA_405B))
    tracemalloc.start()
    analysis, deep = analyze(tmp_path / "405b.json", dtype="bfloat16"), analyze("small", num_layers=10**9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert analysis.parameters == 405_853_388_800 and analysis.optimizer_bytes == 12 * analysis.parameters
    assert "at least 11 H100 cards" in str(analysis) and "deep and narrow" in str(deep) and peak < 5e6


def test_a_subclass_is_not_taken_for_its_parent():
    class Changed(GPT2):
        def __init__(self, config):
            super().__init__(config)
            self.extra = nn.Embedding(5, 16, padding_idx=0)

    model = Changed(tiny().config)
    assert analyze(model).parameters == model.num_parameters() and analyze(model).components["other"] == 5 * 16
    model.__class__.cache_shape = lambda _: (0, 0, 0)
    with pytest.raises(ValueError, match="not Changed"):
        analyze(model)


def test_a_window_shrinks_the_cache():
    model = tiny("gemma3", max_seq_len=64)
    model([1], cache=(cache := model.new_cache()))
    assert analyze(model).kv_cache_bytes == cache.nbytes < analyze(model, attention_windows=None).kv_cache_bytes


@pytest.fixture
def cli(cli, tmp_path, monkeypatch):
    """Gives the output of `analyze`, or its error."""
    monkeypatch.chdir(tmp_path)
    return lambda line, status=0: cli("analyze", *line.split(), status=status)[status]


def test_the_command_gives_json(cli):
    small = json.loads(cli("small --json"))
    figures = [small[key] for key in ("parameters", "head_dim", "kv_values_per_token", "kv_cache_bytes")]
    assert figures == [124_439_808, 64, 18_432, 75_497_472]
    other = json.loads(cli("small --json --dtype bfloat16 --batch-size 3 --context 512"))
    assert other["kv_cache_bytes"] == 3 * 512 * 18_432 * 2
    changed, medium = json.loads(cli("small medium --num-layers 24 --num-heads 16 --set embed_dim=1024 --json"))
    assert changed["parameters"] == medium["parameters"] == 354_823_168


def test_the_command_compares(cli):
    lines = cli("small smollm2-135m --hardware h100 --tflops 2 --bandwidth 50").splitlines()
    assert lines[0].split() == ["small", "smollm2-135m"]
    assert ["total", "124,439,808", "100.0%", "134,515,008", "100.0%"] in [line.split() for line in lines]
    assert [line for line in lines if line.startswith("Upper")] == [
        "Upper bounds on H100 (495 TFLOP/s, 3,350 GB/s)",
        "Upper bounds on your hardware (2 TFLOP/s, 50 GB/s)",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("smal", "did you mean 'small'"),
        ("missing.json", "there is no file missing.json"),
        ("broken.json", "is not a JSON object"),
        ("bert.json", "of type 'bert'"),
        ("negative.json", "cannot analyze negative.json: num_layers must be a whole number"),
        ("small --num-heads 7", "must be divisible by num_heads 7"),
        ("small --set n_layers=2", "did you mean 'num_layers'"),
        ("small --context 2000", "exceeds the model's 1024"),
        ("small --batch-size 0", "batch_size must be a whole number"),
        (f"small --num-layers {10**400}", "num_layers must be a whole number, from 1 to"),
        ("small --hardware z80", "use one of a100, h100"),
        ("small --tflops 3", "needs both"),
        ("small --tflops 0 --bandwidth 1", "must be above 0"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_gets_its_cause(cli, tmp_path, line, message):
    (tmp_path / "broken.json").write_text("{")
    (tmp_path / "bert.json").write_text('{"model_type": "bert"}')
    (tmp_path / "negative.json").write_text('{"model_type": "gpt2", "n_layer": -1}')
    assert message in cli(line, status=1)
