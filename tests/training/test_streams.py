import itertools

import numpy as np
import pytest

from tinygrad_gpt import nn
from tinygrad_gpt.text import ByteTokenizer
from tinygrad_gpt.training import Recipe, batches, train

TEXTS = {
    "text.txt": " ".join(map(str, range(400))),
    "pairs.jsonl": "".join(f'{{"prompt": "{n} + 1 = ", "completion": "{n + 1}"}}\n' for n in range(90, 120)),
}


class Listener(nn.Module):
    def __init__(self):
        self.embedding, self.heard = nn.Embedding(256, 1), []

    def loss(self, ids, targets):
        if self.training:
            self.heard.append((np.array(ids), np.array(targets)))
        return self.embedding(ids).mean()


@pytest.mark.parametrize("name", TEXTS)
def test_the_stream_has_the_rows_of_train(name, tmp_path):
    (text := tmp_path / name).write_text(TEXTS[name])
    recipe = Recipe().replace(steps=3, batch_size=4, context=16, seed=5, plot=False, sample_tokens=0)
    train(model := Listener(), text, recipe, out=tmp_path / "run", quiet=True)
    stream = batches(text, ByteTokenizer(), batch_size=4, context=16, seed=5, held_out=0.1)
    for (ids, targets), (heard_ids, heard_targets) in zip(itertools.islice(stream, 3), model.heard, strict=True):
        np.testing.assert_array_equal(ids, heard_ids[:, : ids.shape[1]])
        np.testing.assert_array_equal(targets, heard_targets[:, : ids.shape[1]])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"context": 5000}, "too little text"), ({"batch_size": 0}, "batch_size"), ({"feild": "x"}, "field")],
)
def test_a_mistake_is_an_error_at_once(options, message, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXTS["text.txt"])
    with pytest.raises(ValueError, match=message):
        batches(text, ByteTokenizer(), **{"batch_size": 2, "context": 8} | options)
