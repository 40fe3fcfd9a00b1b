import base64
import json
import re

import numpy as np
import pytest

from tests.analysis.prompts import HOSTILE
from tests.models.families import KINDS, byte_model
from tests.models.hub import cached_folder, pretrained
from tinygrad_gpt import nn
from tinygrad_gpt.analysis import inspection_page, trace
from tinygrad_gpt.analysis.inspection import token_texts
from tinygrad_gpt.models import LanguageModel
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.text import ByteTokenizer, Tokenizer


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


@pytest.mark.parametrize("kind", KINDS)
def test_the_page_holds_what_the_model_computes(kind):
    model, ids = byte_model(kind), list(b"hello")
    data = data_of(inspection_page(model, "hello"))
    assert np.mean(data["surprise"]) * np.log(2) == pytest.approx(model.loss(ids[:-1], ids[1:]).item(), abs=1e-3)
    np.testing.assert_allclose(
        np.frombuffer(base64.b64decode(data["logits"]), "<f4"), model(ids).numpy()[0, -1], atol=1e-4
    )
    for layer, weights in zip(data["attention"], trace(model, ids).attention.values(), strict=True):
        stored = np.frombuffer(base64.b64decode(layer["weights"]), np.uint8).reshape(layer["heads"], -1)
        percents = 100 * weights.numpy()[0, :, *np.tril_indices(5)].T
        np.testing.assert_array_equal((100 * (stored / 255) ** 2).round(), percents.round())
    for layer in (1, 0):  # the prediction after a layer is that of the model cut off there
        model.blocks = nn.ModuleList(model.blocks[: layer + 1])
        expected = F.softmax(model(ids)).numpy()[0]
        assert data["predictions"][layer]["ids"] == np.argsort(-expected)[:, :5].tolist()
        np.testing.assert_allclose(data["predictions"][layer]["p"], -np.sort(-expected)[:, :5], atol=1e-4)


def test_text_cannot_leave_its_element_and_nothing_is_fetched(model):
    page = inspection_page(model, HOSTILE, title=HOSTILE)
    assert data_of(page)["title"] == HOSTILE and data_of(page)["ids"] == list(HOSTILE.encode())
    assert page.count("</script>") == 2 and "<img" not in page and "<!--" not in page and "http:" not in page


def test_a_model_with_no_blocks_and_a_padded_vocabulary_gets_a_page():
    class Bigram(LanguageModel):
        def __init__(self):
            self.table = nn.Embedding(300, 300)

        def forward(self, ids):
            return self.table(ids)

    data = data_of(inspection_page(Bigram(), "a", tokenizer=ByteTokenizer()))
    assert (data["attention"], data["surprise"], len(data["predictions"]), len(data["vocabulary"])) == ([], [], 1, 256)


def test_tokens_read_as_they_do_in_a_text():
    assert token_texts(ByteTokenizer(), 256)[0xE4] == r"\xe4"
    spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always", "split": True}
    words = {"type": "BPE", "vocab": {"\u2581the": 0, "re": 1}, "merges": []}
    description = json.dumps({"version": "1.0", "added_tokens": [], "decoder": spaces, "model": words})
    assert token_texts(Tokenizer(description), 2) == [" the", "re"]


def test_a_broken_model_is_refused(model):
    model.norm.weight.data[0] = np.nan
    with pytest.raises(ValueError, match="not finite"):
        inspection_page(model, "a")


@pytest.mark.parametrize(
    ("arguments", "context", "message"),
    [
        (["--prompt", "a" * 256], 300, ""),
        (["--prompt", "a" * 257], 300, "257 tokens, and inspect shows 1 to 256"),
        (["--prompt", "a" * 65], 64, "context holds 1 to 64"),
        (["--prompt", "a" * 10**6], 64, "1,000,000 characters"),
        (["--prompt", ""], 64, "the prompt is empty"),
        ([], 64, "one of --prompt and --prompt-file"),
        (["--prompt", "a", "--out", "config.json"], 64, "ends in .html"),
    ],
)
def test_the_command_writes_a_page_or_says_why_not(tmp_path, monkeypatch, cli, arguments, context, message):
    monkeypatch.chdir(tmp_path)
    byte_model(max_seq_len=context).save_pretrained(tmp_path)
    printed = cli("inspect", ".", "--device=cpu", "--out=new/page.html", *arguments, status=1 if message else 0)
    assert message in printed.err and (tmp_path / "new/page.html").exists() == (not message)


@pytest.mark.peers
def test_gpt2s_page_is_small_and_its_maps_are_those_of_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = pretrained("openai-community/gpt2")
    page = inspection_page(model, " one two three four" * 16)
    ids = data_of(page)["ids"]
    assert len(ids) == 64 and len(page.encode()) < 5e6
    theirs = transformers.GPT2Model.from_pretrained(cached_folder("openai-community/gpt2"), attn_implementation="eager")
    with torch.no_grad():
        expected = theirs(torch.tensor([ids]), output_attentions=True).attentions
    np.testing.assert_allclose(list(trace(model, ids).attention.values()), torch.stack(expected), atol=1e-4)
