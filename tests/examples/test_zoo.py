"""The examples of a further family, preference tuning and latent attention, each against another calculation."""

import json
import runpy

import numpy as np
import pytest

from tests.examples.paths import EXAMPLES
from tests.models.families import SMALL, some_ids, tiny
from tests.op_table import assert_close
from tinygrad_gpt import Tensor, nn, no_grad
from tinygrad_gpt.analysis import analyze
from tinygrad_gpt.models import load_model, registry

pytestmark = pytest.mark.filterwarnings("error::tinygrad_gpt.generation.CacheWarning")


@pytest.fixture
def olmo2():
    yield runpy.run_path(str(EXAMPLES / "olmo2.py"))
    del registry.families["olmo2"]


def scrambled(model):
    rng = np.random.default_rng(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.assign(rng.standard_normal(parameter.shape) * 0.4)
    return model


def test_the_outside_family_is_short_and_runs(olmo2, capsys):
    olmo2["main"]()
    assert "OLMo2 [1, 2, 3," in capsys.readouterr().out
    assert len((EXAMPLES / "olmo2.py").read_text().splitlines()) < 100


@pytest.mark.peers
def test_the_outside_family_reads_and_writes_the_folders_of_transformers(olmo2, tmp_path):
    torch, transformers, ids = pytest.importorskip("torch"), pytest.importorskip("transformers"), some_ids(2, 8)
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    theirs = transformers.Olmo2ForCausalLM(transformers.Olmo2Config(vocab_size=50, num_key_value_heads=2, **sizes))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    theirs.save_pretrained(tmp_path)
    ours = load_model(tmp_path)
    ours.save_pretrained(tmp_path / "again")
    for model in (theirs, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")):
        assert abs(model(torch.tensor(ids)).logits.detach().numpy() - ours(ids).numpy()).max() < 1e-4
    greedy = theirs.generate(torch.tensor([[2, 3]]), max_new_tokens=12, do_sample=False)[0].tolist()
    assert ours.generate([2, 3], 12, temperature=0) == greedy
    assert analyze(tmp_path).parameters == theirs.num_parameters()
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"clip_qkv": 8.0}))
    with pytest.raises(ValueError, match="clip_qkv"):
        load_model(tmp_path)


def test_the_preference_loss_is_the_papers(script):
    example, sizes = runpy.run_path(str(EXAMPLES / "preference_tuning.py")), {"vocab_size": 256, "max_seq_len": 64}
    base, policy = tiny("llama", **sizes), scrambled(nn.add_lora(tiny("llama", **sizes), 2))

    def log_probability(model, prompt, answer):
        logits = model(list(prompt + answer)).numpy()[0, len(prompt) - 1 : -1].astype(np.float64)
        return (logits[np.arange(len(answer)), list(answer)] - np.log(np.exp(logits).sum(-1))).sum()

    merged, losses = nn.merged_lora(policy), []
    for prompt, *answers in example["PAIRS"]:
        chosen, rejected = (log_probability(merged, prompt, x) - log_probability(base, prompt, x) for x in answers)
        losses.append(np.log1p(np.exp(-0.3 * (chosen - rejected))))
    assert example["dpo_loss"](policy, example["PAIRS"], 0.3).item() == pytest.approx(np.mean(losses), rel=1e-4)
    first, *_, last = (float(line.split()[-1]) for line in script("preference_tuning.py").splitlines())
    assert first == pytest.approx(np.log(2), abs=1e-4) and last < first / 3


def test_latent_attention_from_the_cache_is_the_papers_absorbed_form():
    layer = scrambled(runpy.run_path(str(EXAMPLES / "latent_attention.py"))["LatentAttention"](8, 2, 4, 3))
    weights = {name.removesuffix(".weight"): x.numpy().astype(np.float64) for name, x in layer.named_parameters()}
    x, cache = np.random.default_rng(1).standard_normal((6, 8)).astype(np.float32), nn.KVCache(0, 1, 0, 6, 0)

    def turned(vector, position):
        pairs = (vector[:2] + 1j * vector[2:]) * np.exp(1j * position * np.array([1, 0.01]))
        return np.concatenate([pairs.real, pairs.imag])

    latents = x @ weights["to_latent.0"].T
    latents = latents / np.sqrt((latents**2).mean(-1, keepdims=True)) * weights["to_latent.1"]
    positions = np.array([turned(weights["to_position"] @ token, t) for t, token in enumerate(x)])
    for t, token in enumerate(x):
        heads = []
        for (q, q_position), (to_key, to_value) in zip(
            (weights["q_proj"] @ token).reshape(2, 2, 4), weights["from_latent"].reshape(2, 2, 4, 3), strict=True
        ):
            scores = np.exp((latents @ (q @ to_key) + positions @ turned(q_position, t))[: t + 1] / 8**0.5)
            heads.append(to_value @ (scores / scores.sum() @ latents[: t + 1]))
        with no_grad():
            rotation = nn.RotaryEmbedding(4)(Tensor(cache.advance(1)))
            y = layer(Tensor(token[None, None]), rotation, None, True, cache[0])
        assert_close(y.numpy()[0, 0], weights["out_proj"] @ np.concatenate(heads), 1e-5)
    assert cache.nbytes == 6 * (3 + 4) * 4


def test_a_latent_model_generates_from_its_cache(script):
    model = scrambled(
        runpy.run_path(str(EXAMPLES / "latent_attention.py"))["LatentLlama"].from_preset("llama-mini", **SMALL)
    )
    prompts = [[1, 2, 3], [4]]
    assert model.generate(prompts, 12, seed=0) == model.generate(prompts, 12, seed=0, use_cache=False)
    assert "the quick brown fox jumps over the lazy dog." in script("latent_attention.py")
