"""The same weights in transformers and PyTorch."""

import json
import random

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.models.families import KINDS, KNOWN_TO_TRANSFORMERS, SCALING, some_ids, tiny
from tests.models.hub import cached_folder, pretrained
from tests.text.sentencepiece import sentencepiece
from tinygrad_gpt import no_grad, optim
from tinygrad_gpt.models import GPT2, load_model
from tinygrad_gpt.text import ByteTokenizer

pytestmark = pytest.mark.peers
PROMPT = "Alan Turing theorized that computers would one day become"
PROSE = (
    "The ferry left at dawn, with 12 crates of lemons and a piano that nobody had ordered.\n"
    "At the café on the far shore, a woman said 你好 to the captain, and asked whether it was in tune. It was not."
)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_pretrained_models(name, torch, transformers, tmp_path):
    ours = pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(cached_folder(name), dtype=torch.float32)
    ids = ours.tokenizer.encode(PROSE)
    with torch.no_grad(), no_grad():
        expected, cache = theirs(torch.tensor([ids])).logits.numpy(), ours.new_cache(capacity=len(ids))
        cached = [ours(chunk, cache=cache).numpy() for chunk in np.split(np.array(ids), [20, 21, 22, 25])]
        assert abs(ours(ids).numpy() - expected).max() < 2e-3
        assert abs(np.concatenate(cached, axis=1) - expected).max() < 2e-3

    prompt = ours.tokenizer.encode(PROMPT)
    greedy = ours.generate(prompt, 20, temperature=0)
    assert greedy == theirs.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0].tolist()
    if name == "openai-community/gpt2":
        assert ours.tokenizer.decode(greedy).startswith(PROMPT + " the most powerful machines on the planet.")
        ours.save_pretrained(tmp_path)
        assert transformers.AutoTokenizer.from_pretrained(tmp_path)(PROMPT).input_ids == prompt


def test_pythia_is_as_close_to_exact_as_pytorch_is(torch, transformers, tmp_path):
    """Its logits are around 1,000, and its attention magnifies rounding, so float64 is the yardstick."""
    ours, folder = pretrained("EleutherAI/pythia-70m"), cached_folder("EleutherAI/pythia-70m")
    theirs, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), ours.tokenizer.encode(PROSE)
    with torch.no_grad(), no_grad():
        exact, rounded = (theirs.to(x)(torch.tensor([ids])).logits.numpy() for x in (torch.float64, torch.float32))
        cache = ours.new_cache()
        cached = [ours(chunk, cache=cache).numpy() for chunk in np.split(np.array(ids), [20, 21, 22, 25])]
        for logits in (ours(ids).numpy(), np.concatenate(cached, axis=1)):
            assert abs(logits - exact).mean() < 2 * abs(rounded - exact).mean()
        prompt = ours.tokenizer.encode(PROMPT)
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0].tolist()
        assert ours.generate(prompt, 20, temperature=0) == expected


def test_rounding_errors_are_of_pytorchs_size(torch, transformers):
    """Repetition makes GPT-2 magnify rounding: here transformers' own float32 logits are over 2e-3 from its float64."""
    ours = pretrained("openai-community/gpt2")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(cached_folder("openai-community/gpt2"))
    ids = ours.tokenizer.encode(PROMPT + " very fast. Café, 你好!\n" * 8)
    with torch.no_grad(), no_grad():
        rounded, exact = (
            theirs.to(dtype)(torch.tensor([ids])).logits.numpy() for dtype in (torch.float32, torch.float64)
        )
        assert abs(ours(ids).numpy() - exact).mean() < 2 * abs(rounded - exact).mean()


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_opens_what_we_save_and_agrees_or_refuses(kind, torch, transformers, tmp_path):
    model, ids = tiny(kind), some_ids(2, 8)
    model.save_pretrained(tmp_path, ByteTokenizer())
    if kind not in KNOWN_TO_TRANSFORMERS:
        with pytest.raises(ValueError, match="tinygrad_gpt_"):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        return
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert abs(theirs(torch.tensor(ids)).logits.detach().numpy() - model(ids).numpy()).max() < 1e-4
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("é \n").input_ids == [195, 169, 32, 10]
    theirs.save_pretrained(tmp_path / "theirs")
    np.testing.assert_array_equal(load_model(tmp_path / "theirs")(ids).numpy(), model(ids).numpy())


def random_settings(family, draw):
    """Sizes, and a random half of the keys that transformers reads, in each of their spellings."""
    heads, width = draw.choice([1, 2, 4]), draw.choice([8, 16, 24])
    if family == "gpt2":
        sizes = {"n_embd": width, "n_head": heads, "n_layer": draw.randint(1, 2), "n_positions": 8}
        options = {
            "n_inner": [None, 12],
            "activation_function": ["gelu", "gelu_fast", "gelu_pytorch_tanh", "relu", "relu2", "silu", "swish"],
            "layer_norm_epsilon": [1e-5, 0.1],
            "num_attention_heads": [1, 2, 4],
            "hidden_size": [8, 16],
            "num_hidden_layers": [1, 3],
            "max_position_embeddings": [9],
            "reorder_and_upcast_attn": [True],
            "attn_pdrop": [0.3],
        }
    elif family == "gpt_neox":
        sizes = {
            "hidden_size": 8 * heads,
            "num_attention_heads": heads,
            "num_hidden_layers": 2,
            "intermediate_size": 12,
        }
        options = {
            "hidden_act": ["gelu_fast", "relu"],
            "layer_norm_eps": [0.1],
            "use_parallel_residual": [False],
            "attention_bias": [False],
            "tie_word_embeddings": [True],
            "rotary_pct": [0.5, 0.8, 1],
            "rotary_emb_base": [5],
            "rope_theta": [3.0],
            "partial_rotary_factor": [0.75],
            "rope_parameters": [{"rope_theta": 30.0}, {"rope_type": "default", "partial_rotary_factor": 0.5}],
        }
    else:
        sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": 2, "intermediate_size": 12}
        options = {
            "num_key_value_heads": [1, heads, None],
            "head_dim": [4, 6],
            "rms_norm_eps": [1e-5, 0.1],
            "tie_word_embeddings": [True, True, False],
            "rope_theta": [3.0, 100],
            "rope_parameters": [{"rope_theta": 30.0}, {"rope_type": "default"}],
            "rope_scaling": [None, {"type": "default"}, {"rope_type": "default", "rope_theta": 9.0}],
            "pad_token_id": [3],
        }
        if family == "llama":
            options["pretraining_tp"] = [2]
            options["rope_scaling"] += [{"rope_type": "llama3", **SCALING}] * 2
            options["rope_parameters"] += [{"rope_type": "llama3", "rope_theta": 20.0, **SCALING}]
            options["rope_scaling"] += [{"type": "linear", "factor": 3.0}]
        elif family == "mistral":
            sizes["num_key_value_heads"] = heads
            options |= {"num_key_value_heads": [1], "sliding_window": [1, 3, 3, None]}
        elif family == "gemma3_text":
            sizes |= {"num_key_value_heads": heads, "num_hidden_layers": 7, "sliding_window": 3}
            local, linear = {"rope_type": "default", "rope_theta": 4.0}, {"rope_type": "linear", "factor": 8.0}
            options |= {
                "num_key_value_heads": [1],
                "rope_parameters": [{"sliding_attention": local, "full_attention": linear | {"rope_theta": 9.0}}],
                "rope_scaling": [None, linear | {"factor": 2.0}],
                "rope_local_base_freq": [7.0],
                "query_pre_attn_scalar": [5],
                "sliding_window_pattern": [1, 2, 9],
                "layer_types": [draw.choices(["sliding_attention", "full_attention"], k=7)],
                "final_logit_softcapping": [None],
            }
        else:
            sizes["num_key_value_heads"] = heads
            options |= {"sliding_window": [2, None], "max_window_layers": [0], "use_sliding_window": [False]}
    chosen = {key: draw.choice(values) for key, values in options.items() if draw.random() < 0.5}
    return {"model_type": family, "vocab_size": 50, **sizes, **chosen}


UNIMPLEMENTED = {
    "gpt2": [{"scale_attn_weights": False}, {"scale_attn_by_inverse_layer_idx": True}, {"is_causal": False}],
    "llama": [{"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, {"hidden_act": "gelu"}, {"is_causal": False}],
    "qwen2": [{"use_sliding_window": True}, {"layer_types": ["sliding_attention"] * 2}],
    "qwen3": [{"attention_bias": True}, {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}],
    "mistral": [{"layer_types": ["full_attention"] * 2}, {"sliding_window": 0}, {"sliding_window": -1}],
    "gemma3_text": [
        *({key: 30.0} for key in ("final_logit_softcapping", "attn_logit_softcapping")),
        *({"use_bidirectional_attention": True}, {"layer_types": ["chunked_attention"] * 7}, {"sliding_window": None}),
    ],
    "gpt_neox": [{"rope_scaling": {"type": "linear", "factor": 2.0}}, {"hidden_act": "mish"}, {"hidden_size": 0}],
}


@pytest.mark.parametrize(
    ("family", "seed"),
    [(family, seed) for family in UNIMPLEMENTED for seed in range(24 if family in ("gpt2", "llama") else 8)],
)
def test_random_configs_give_transformers_logits_or_are_refused_by_name(family, seed, torch, transformers, tmp_path):
    draw, ids, open_theirs = random.Random(seed), some_ids(2, 8), transformers.AutoModelForCausalLM
    settings = random_settings(family, draw)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    state = open_theirs.from_config(transformers.AutoConfig.from_pretrained(tmp_path)).state_dict()
    rng = np.random.default_rng(seed)
    arrays = {name: rng.normal(0, 0.4, tensor.shape).astype(np.float32) for name, tensor in state.items()}
    if settings.get("tie_word_embeddings", family in ("gpt2", "gemma3_text")):  # the file may hold either name, or both
        embedding = next(name for name in arrays if "wte" in name or "embed_" in name)
        arrays.pop(draw.choice([embedding, "lm_head.weight", *[None] * (family == "llama")]), None)
    save_file(arrays, tmp_path / "model.safetensors", {"format": "pt"})
    logits = load_model(tmp_path)(ids).numpy()
    load_model(tmp_path).save_pretrained(tmp_path / "again")
    for folder in (tmp_path, tmp_path / "again"):
        assert abs(open_theirs.from_pretrained(folder)(torch.tensor(ids)).logits.detach().numpy() - logits).max() < 1e-4

    (key,) = change = draw.choice(UNIMPLEMENTED[family])
    (tmp_path / "config.json").write_text(json.dumps(settings | change))
    with pytest.raises(ValueError, match=key.removesuffix("scaling")):
        load_model(tmp_path)


def test_a_chat_model_is_the_same_to_transformers_once_we_have_saved_it(transformers, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    pretrained(name).save_pretrained(tmp_path)

    def facts(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        chat = tokenizer.apply_chat_template([{"role": "user", "content": PROSE}], add_generation_prompt=True)
        generation = transformers.GenerationConfig.from_pretrained(folder).to_dict()
        return (
            chat,
            tokenizer.special_tokens_map,
            generation,
            transformers.AutoConfig.from_pretrained(folder).pad_token_id,
        )

    assert facts(tmp_path) == facts(cached_folder(name))


def test_the_start_token_is_that_of_transformers(transformers, tmp_path):
    tiny("llama", vocab_size=300).save_pretrained(tmp_path, sentencepiece())
    ours = load_model(tmp_path).tokenizer
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("ok: no").input_ids == ours.with_start(
        ours.encode("ok: no")
    )


def test_ten_adamw_steps_follow_pytorch(torch, transformers, tmp_path):
    ours = GPT2.from_preset("mini")
    ours.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    optimizers = [
        family.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
        for family, model in ((optim, ours), (torch.optim, theirs))
    ]
    losses = []
    for ids in some_ids(10, 4, 65, vocab_size=30):
        logits = theirs(torch.tensor(ids[:, :-1])).logits
        pair = (
            ours.loss(ids[:, :-1], ids[:, 1:]),
            torch.nn.functional.cross_entropy(logits.mT, torch.tensor(ids[:, 1:])),
        )
        for loss in pair:
            loss.backward()
        optim.clip_grad_norm(ours.parameters(), 1.0)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append([loss.item() for loss in pair])
    np.testing.assert_allclose(*np.transpose(losses), atol=1e-3, rtol=0)
    assert losses[-1][0] < losses[0][0] - 1
