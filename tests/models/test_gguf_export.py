import contextlib
import http.client
import json
import shutil
import socket
import subprocess

import gguf
import numpy as np
import pytest

from tests.models.families import byte_model, tiny
from tests.text.templates import conversation
from tinygrad_gpt.models import export_gguf
from tinygrad_gpt.text import ByteTokenizer, load_tokenizer
from tinygrad_gpt.text.conversations import with_template
from tinygrad_gpt.text.tokenizer import CharTokenizer


def with_bytes(kind, **overrides):
    return byte_model(kind, embed_dim=64, **overrides)  # q8_0 needs rows of a multiple of 32


def test_the_command_writes_every_tensor_and_never_overwrites(tmp_path, cli):
    model, out = with_bytes("gpt2"), tmp_path / "model.gguf"
    model.save_pretrained(tmp_path)
    for status in (0, 1):
        printed = cli("export", tmp_path, "--format", "gguf", "--out", out, status=status)
        assert ("exists" in printed.err) == status


def test_layouts_and_dtypes(tmp_path):
    model = with_bytes("gpt2", bias=False).to(dtype="bfloat16")
    for dtype in ("float32", "float16", "bfloat16", "q8_0"):
        export_gguf(model, tmp_path / dtype, dtype)
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / dtype).tensors}
        stored = tensors["blk.1.attn_output.weight"]
        expected = model.blocks[1].attention.out_proj.weight.numpy().astype(np.float32)
        np.testing.assert_allclose(
            gguf.dequantize(stored.data, stored.tensor_type),
            expected,
            atol=0 if dtype in ("float32", "bfloat16") else 0.01,
        )
        assert not tensors["blk.1.attn_output.bias"].data.any()


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("post-norm", "activation='relu'"),
        ("no-positions", "positions='none'"),
        ("llama-variant", "squared_relu"),
        ("mistral", "attention_windows"),
        ("gemma3", "not implemented for Gemma3"),
        ("neox", "not implemented for GPTNeoX"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused_with_the_reason(kind, reason, tmp_path):
    with pytest.raises(ValueError, match=reason):
        export_gguf(with_bytes(kind), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_character_tokenizer_is_refused(tmp_path):
    model = tiny()
    model.tokenizer = CharTokenizer("abc")
    with pytest.raises(ValueError, match="--tokenizer byte"):
        export_gguf(model, tmp_path / "out")


@contextlib.contextmanager
def llama_server(path):
    """Gives a function that posts JSON to it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(route, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", route, json.dumps(body))
            return json.load(connection.getresponse())

    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("server is listening" in line for line in server.stderr)
            yield post
        finally:
            server.kill()


@pytest.mark.peers
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server")
@pytest.mark.parametrize("kind", ["gpt2", "llama", "llama-untied", "llama3", "qwen2", "qwen3", "mistral"])
def test_llama_cpp_reads_a_conversation_and_answers_as_we_do(kind, tmp_path):
    model, messages = with_bytes(kind, attention_windows=None), conversation("Café 你好, 12")
    model.tokenizer = with_template(model.tokenizer)
    export_gguf(model, tmp_path / "out")
    prompt = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    not_text = [[token, False] for token in range(128, 256)]  # the server fails on an answer that is not UTF-8
    ours = model.generate(prompt, 12, temperature=0, logits_rule=lambda logits, _: logits[128:].fill(-np.inf))
    with llama_server(tmp_path / "out") as post:
        assert post("/tokenize", content=post("/apply-template", messages=messages)["prompt"])["tokens"] == prompt
        theirs = post(
            "/completion", prompt=prompt, n_predict=12, temperature=0, logit_bias=not_text, return_tokens=True
        )
    assert prompt + theirs["tokens"] == ours


def test_the_start_and_end_tokens_stay_apart(tmp_path):
    model = with_bytes("llama")
    model.bos_token_id, model.eos_token_id = 1, 2
    export_gguf(model, tmp_path / "model.gguf")
    fields = gguf.GGUFReader(tmp_path / "model.gguf").fields
    assert [fields[f"tokenizer.ggml.{name}_token_id"].contents() for name in ("bos", "eos")] == [1, 2]


def test_a_tokenizer_larger_than_the_vocabulary_is_not_cut_short(tmp_path):
    model = tiny()
    model.tokenizer = ByteTokenizer()
    with pytest.raises(ValueError, match="256 tokens and the model only 50"):
        export_gguf(model, tmp_path / "model.gguf")


def test_qwen_keeps_its_rows_in_order_and_llama_3_gives_its_frequencies(tmp_path):
    def tensors(model):
        export_gguf(model, tmp_path / "out")
        return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(tmp_path / "out").tensors}

    for kind, extra in (("qwen2", "blk.0.attn_k.bias"), ("qwen3", "blk.0.attn_k_norm.weight")):
        stored = tensors(model := with_bytes(kind))
        assert (
            extra in stored and (stored["blk.0.attn_q.weight"] == model.blocks[0].attention.q_proj.weight.numpy()).all()
        )
    assert tensors(with_bytes("llama3"))["rope_freqs.weight"][[0, -1]].tolist() == [1, 8]
    with pytest.raises(ValueError, match="head_dim=8"):
        tensors(with_bytes("qwen2", head_dim=8))


@pytest.mark.peers
def test_qwens_way_of_splitting_words_is_known(tmp_path):
    transformers, model = pytest.importorskip("transformers"), with_bytes("qwen2", vocab_size=260)
    transformers.Qwen2Tokenizer(vocab=ByteTokenizer().vocabulary(), merges=[]).save_pretrained(tmp_path)
    model.tokenizer = load_tokenizer(tmp_path)
    export_gguf(model, tmp_path / "out")
    assert gguf.GGUFReader(tmp_path / "out").fields["tokenizer.ggml.pre"].contents() == "qwen2"


def test_more_end_tokens_than_the_file_can_mark_are_refused(tmp_path):
    (model := byte_model()).eos_token_id = [1, 2, 3, 4]
    with pytest.raises(ValueError, match="3 end tokens"):
        export_gguf(model, tmp_path / "model.gguf")
    assert not any(tmp_path.iterdir())
