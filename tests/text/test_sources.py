"""Hub models, from a stand-in for the hub that this file serves on the loopback address."""

import errno
import functools
import hashlib
import json
import os
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import huggingface_hub.constants
import huggingface_hub.file_download
import pytest

from tests.models.families import tiny
from tinygrad_gpt import nn
from tinygrad_gpt.analysis import analyze
from tinygrad_gpt.models import GPT2, load_model, save_adapter
from tinygrad_gpt.text import ByteTokenizer, load_tokenizer

NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, urlparse(self.path).path.strip("/").split("/")
        hub.requests.append(self.path)
        asks_api = parts[0] == "api"
        owner, model, action, revision, *file = parts[2 * asks_api :]
        commit = hub.branches.get(revision, revision)
        files = {path.name: path.read_bytes() for path in (hub.root / commit).glob("*")}
        if f"{owner}/{model}" != NAME or not files:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound" if model == "model" else "RepoNotFound"})
        if action == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": OLD} for name in files]
            return self.answer(200, json.dumps(tree).encode())
        if asks_api:
            siblings = [{"rfilename": name} for name in files]
            return self.answer(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())
        if hub.gated:
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        content = files[file[0]]
        return self.answer(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, content, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its model has one layer in the OLD commit, which `main` names at first, and two in the NEW."""
    for commit, layers in ((OLD, 1), (NEW, 2)):
        tiny(num_layers=layers, vocab_size=256).save_pretrained(tmp_path / commit, ByteTokenizer())
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.branches, server.requests, server.gated = tmp_path, {"main": OLD, "v2": NEW}, [], False
        server.cache, address = tmp_path / "cache", f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.snapshot_download, endpoint=address, token=False)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        constants = {"HF_HUB_CACHE": str(server.cache), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        look_up = socket.getaddrinfo  # nothing may reach the real hub
        monkeypatch.setattr(
            socket,
            "getaddrinfo",
            lambda host, *a, **k: look_up(host, *a, **k) if host == "127.0.0.1" else pytest.fail(host),
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def go_offline(hub):
    hub.shutdown()
    hub.server_close()


def test_a_model_that_changed_on_the_hub_comes_from_one_commit(hub):
    assert analyze(NAME).config["num_layers"] == 1 and load_tokenizer(NAME).vocab_size == 256
    assert not any(request.endswith(".safetensors") for request in hub.requests)
    hub.branches["main"] = NEW
    assert len(load_model(NAME).blocks) == 2


def test_a_revision_is_a_branch_or_a_commit(hub):
    models = [load_model(NAME), GPT2.from_pretrained(NAME, revision="v2"), load_model(f"{NAME}@{NEW}")]
    assert [len(model.blocks) for model in [*models, load_model(NAME)]] == [1, 2, 2, 1]
    with pytest.raises(FileNotFoundError, match="no revision 'v3'"):
        load_tokenizer(NAME, revision="v3")
    with pytest.raises(ValueError, match="is a folder"):
        load_model(hub.root / OLD, revision="v2")


def test_a_cached_sharded_model_asks_the_hub_nothing(hub):
    shard = (hub.root / OLD / "model.safetensors").rename(hub.root / OLD / "part-1.safetensors")
    (hub.root / OLD / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": shard.name}}))
    load_model(NAME)
    hub.requests.clear()
    assert len(load_model(NAME).blocks) == 1 and hub.requests == []


@pytest.mark.parametrize("online", [True, False])
def test_a_cache_with_only_config_weights_and_tokenizer_is_completed_if_it_can_be(hub, online):
    snapshot = shutil.copytree(hub.root / OLD, hub.cache / "models--some--model/snapshots" / OLD)
    (snapshot / "tokenizer_config.json").unlink()
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(OLD)
    if not online:
        go_offline(hub)
    assert bool(load_model(NAME).tokenizer.settings) == online


def test_each_refusal_has_its_own_remedy(hub):
    with pytest.raises(FileNotFoundError, match=r"some/other.*Check the name, and if it is private"):
        load_model("some/other")
    hub.gated = True
    with pytest.raises(FileNotFoundError, match=r"gated.*log in"):
        load_model(NAME)
    go_offline(hub)
    with pytest.raises(FileNotFoundError, match="the network"):
        load_model("some/other")


def test_an_adapter_and_its_base_both_come_from_the_hub(hub):
    save_adapter(nn.add_lora(load_model(hub.root / NEW), 2), hub.root / ("c" * 40), f"{NAME}@v2")
    hub.branches["main"] = "c" * 40
    assert isinstance(load_model(NAME).blocks[1].attention.in_proj, nn.LoRALinear)


@pytest.mark.parametrize(
    "name", ["runs/2031-plan", "merger.safetensors", "my-model", "plans/best", "a/b.gguf", "a/b/c"]
)
def test_a_name_that_looks_like_a_path_is_never_sent(hub, name):
    for load in (load_model, load_tokenizer, analyze):
        with pytest.raises((FileNotFoundError, ValueError), match=r"no folder|unknown folder"):
            load(name)
    assert hub.requests == []


def test_with_a_revision_any_name_is_a_hub_id(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # `make demo` leaves a folder runs/, and a name below a real folder is never sent
    with pytest.raises(FileNotFoundError, match="could not be fetched"):
        load_model("runs/other@main")
    assert hub.requests


def test_a_cached_folder_that_lacks_its_template_gets_it(hub):
    snapshot = shutil.copytree(hub.root / OLD, hub.cache / "models--some--model/snapshots" / OLD)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(OLD)
    (hub.root / OLD / "chat_template.jinja").write_text("{{ messages }}")
    assert load_model(NAME).tokenizer.chat_template == "{{ messages }}"
    hub.requests.clear()
    assert load_model(NAME).tokenizer.chat_template and hub.requests == []


def test_a_full_disk_is_not_blamed_on_the_network(hub, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(huggingface_hub.file_download, "http_get", full)
    with pytest.raises(OSError, match=f"{os.strerror(errno.ENOSPC)}.*make room"):
        load_model(NAME)
