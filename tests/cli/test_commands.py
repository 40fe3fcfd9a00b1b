import io
import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.training import tiny
from tinygrad_gpt.backend import choose_device
from tinygrad_gpt.cli import COMMANDS, main, options
from tinygrad_gpt.generation import Sampler
from tinygrad_gpt.models import load_model
from tinygrad_gpt.text import terminal
from tinygrad_gpt.training import Recipe, parallel


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds corpus.txt, and `run`, which was trained on it."""
    home = tmp_path_factory.mktemp("home")
    (home / "corpus.txt").write_text(tiny.TEXT, encoding="utf-8")
    with pytest.raises(SystemExit) as ended:
        main(["train", str(home / "corpus.txt"), *tiny.FLAGS, "--steps=60", "--lr=0.01", f"--out={home / 'run'}"])
    assert ended.value.code == 0
    return home


@pytest.fixture
def cli(cli, home, monkeypatch):
    monkeypatch.chdir(home)
    return cli


@pytest.fixture
def greedy(cli):
    return lambda *arguments, **options: cli("sample", "run", "--temperature=0", "--device=cpu", *arguments, **options)


def test_sample_prints_what_generate_gives_and_the_speeds_apart(cli):
    printed = cli("sample", "run", "--prompt=the", "--seed=3", "--top-k=5", "--max-new-tokens=40", "--device=cpu")
    assert printed.out == bytes(load_model("run").generate(list(b"the"), 40, seed=3, top_k=5)).decode() + "\n"
    assert "prefill: 3 tokens" in printed.err and "decode: 39 tokens" in printed.err


def test_every_way_to_give_a_prompt_agrees(greedy, tmp_path):
    expected = greedy("--prompt", "café").out
    (tmp_path / "prompt.txt").write_text("café", encoding="utf-16")
    assert greedy("--prompt-file", tmp_path / "prompt.txt").out == expected
    assert greedy("--prompt-file", "-", "--encoding=cp1252", stdin=b"caf\xe9").out == expected
    assert greedy("--prompt", "café", "--no-cache").out == expected
    assert greedy("--interactive", stdin="café\ncafé\n".encode()).out == 2 * expected
    assert greedy("--prompt", "café", "--num-samples=2").out == f"{expected}---\n{expected}"
    assert len(greedy("--prompt", "", "--max-new-tokens=5").out) == 6


def test_a_stop_string_is_not_shown(greedy):
    text = greedy("--prompt=the").out[3:]
    assert greedy("--prompt=the", "--stop", text[4:7]).out == f"the{text[: text.index(text[4:7])]}\n"


def test_log_probabilities_come_as_a_table_or_as_json(greedy):
    sample = json.loads(greedy("--prompt=the", "--max-new-tokens=4", "--json").out)
    assert bytes(sample["new_ids"]).decode() == sample["text"] and sample["stop_reason"] == "length"
    table = greedy("--prompt=the", "--max-new-tokens=4", "--log-probs").out.splitlines()[-4:]
    assert [float(line.split()[0]) for line in table] == pytest.approx(sample["log_probs"], abs=1e-4)


def test_eval_gives_the_same_for_text_standard_input_and_tokens(cli, tmp_path):
    cli("prepare", "corpus.txt", "--out", tmp_path / "tokens")
    results = [
        json.loads(cli("eval", "run", source, "--json", "--device=cpu", stdin=tiny.TEXT.encode("utf-16")).out)
        for source in ("corpus.txt", "-", tmp_path / "tokens")
    ]
    assert results[0] == results[1] == results[2]
    assert results[0]["tokens"] == len(tiny.TEXT.encode()) - 1 and results[0]["loss"] < 2.5
    assert "window 16, stride 8" in cli("eval", "run", "corpus.txt", "--stride=8", "--device=cpu").out


def test_int8_samples_and_scores_about_the_same(cli, greedy):
    def loss(*flags):
        return json.loads(cli("eval", "run", "corpus.txt", "--json", "--device=cpu", *flags).out)["loss"]

    assert 0 < abs(loss("--quantize=int8") - loss()) < 0.02
    assert len(greedy("--quantize=int8", "--prompt=the", "--max-new-tokens=5").out) == 9


def test_weights_are_narrowed_by_default_only_where_that_loses_nothing(home, tmp_path):
    load_model(home / "run").to("bfloat16").save_pretrained(tmp_path)
    found = [options.open_model(str(folder), "cpu", options.IF_EXACT).quantized for folder in (home / "run", tmp_path)]
    assert found == [None, "bfloat16"]


def test_a_run_on_standard_input_resumes_with_no_other_argument(cli, home, tmp_path):
    flags = [*tiny.FLAGS, "--steps=60", "--lr=0.01", "--out", tmp_path]
    cli("train", "-", *flags, "--stop-after=30", stdin=tiny.TEXT.encode())
    assert "optimizer.lr is 0.5" in cli("train", "--resume", "--out", tmp_path, "--lr=0.5", status=1).err
    cli("train", "-", *flags, "--resume", "--stop-after=40")
    cli("train", "--resume", "--out", tmp_path, "--device=cpu")
    tiny.assert_identical(home / "run", tmp_path)


def test_flags_override_the_recipe_and_set_reaches_any_key(cli, tmp_path):
    flags = ["--recipe=shakespeare-cpu", "--steps=2", "--context=8", "--set=optimizer.betas=[0.5, 0.6]"]
    cli("train", "corpus.txt", *tiny.FLAGS, *flags, "--out", tmp_path)
    recipe = Recipe.load(tmp_path / "recipe.toml")
    assert (recipe.train.steps, recipe.train.context, recipe.optimizer.betas) == (2, 8, (0.5, 0.6))
    assert (recipe.model["bias"], recipe.optimizer.lr) == (False, 1e-3)
    assert "'z'" in cli("sample", tmp_path, "--prompt=caz", "--device=cpu", status=1).err


def test_init_fine_tunes_gently(cli, tmp_path):
    cli("train", "corpus.txt", "--init=run", "--steps=2", "--set=train.plot=false", "--device=cpu", "--out", tmp_path)
    assert Recipe.load(tmp_path / "recipe.toml").optimizer.lr == 1e-4 and tiny.metrics(tmp_path)[0]["loss"] < 2.5


def test_plot_draws_several_runs(cli, home, tmp_path):
    cli("plot", "run", home / "run/metrics.jsonl", "--out", tmp_path / "both.svg")
    assert (tmp_path / "both.svg").read_text().count("held out") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train absent.txt", "absent.txt"),
        ("train --set train.stpes=5", "did you mean 'train.steps'"),
        ("train --set steps", "table.key=value"),
        ("train --preset smal", "did you mean 'small'"),
        ("train --set model.num_heads=5", "divisible"),
        ("train --init run --preset mini", "conflict"),
        ("train --init run --context 99", "context of 16"),
        ("train --init run --set model.num_layers=1", "do not fit"),
        ("train --vocab-size 500", "--tokenizer bpe"),
        ("train --lora 4", "--init"),
        ("train --init run --lora 99999", "rank"),
        ("train --tokenizer chars", "spelt 'char'"),
        ("train --set model.activation=[]", "activation"),
        ("train --resume", "--out"),
        ("train --accumulate 1000000000", "1,048,576 rows"),
        ("train --set data.held_out=1e-320", "data.held_out must be 0, or"),
        ("train --set train.steps=1e300", "too large"),
        pytest.param("train --set optimizer.lr=" + "9" * 400, "must be a number", id="a huge rate"),
        pytest.param("train --set train.steps=" + "[" * 2000, "100 levels", id="deep brackets"),
        ("train --out run", "--resume"),
        ("sample run/absent", "no folder"),
        ("sample run --top-p 2", "top_p"),
        ("sample run --prompt a --interactive", "one of them"),
        ("eval run corpus.txt --stride 99", "stride"),
        ("prepare corpus.txt --out run", "overwritten"),
        ("plot absent", "metrics.jsonl"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(cli, home, arguments, message):
    before = {path for path in home.rglob("*") if path.is_file()}
    device = ["--device=cpu"] * arguments.startswith(("train", "sample", "eval"))
    last_line = cli(*arguments.split(), *device, status=1).err.splitlines()[-1]
    assert last_line.startswith("error: ") and message in last_line
    assert {path for path in home.rglob("*") if path.is_file()} == before


def test_without_a_gpu_auto_and_cuda_say_why(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert choose_device("auto")[0] == "cpu"
    assert "Using the CPU" in cli("sample", "run", "--max-new-tokens=1").err
    refusal = cli("train", "--device=cuda", status=1).err
    assert "no NVIDIA GPU" in refusal or "install" in refusal  # the second where there is a card


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_PORT", "SLURM_STEP_NUM_TASKS"])
def test_under_a_launcher_without_mpi4py_it_says_so(cli, monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    parallel.join_world.cache_clear()
    assert "tinygrad-gpt[mpi]" in cli("train", status=1).err


def test_help_lists_the_commands_and_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *tiny.COMMAND[1:], "--help"], capture_output=True, text=True, timeout=120
    )
    assert all(name in done.stdout for name in COMMANDS)
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "numpy" in loaded and not loaded & {"numba", "matplotlib", "tokenizers", "scipy", "huggingface_hub"}


@pytest.mark.skipif(os.name != "posix", reason="needs a POSIX locale")
def test_an_ascii_locale_changes_no_token_and_ends_no_run(greedy):
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    arguments = ["--prompt", "café 你好", "--max-new-tokens=20"]
    command = [*tiny.COMMAND, "sample", "run", "--temperature=0", "--device=cpu", *(a.encode() for a in arguments)]
    done = subprocess.run(command, env=ascii_only, capture_output=True, timeout=300)
    assert done.stdout == greedy(*arguments).out.encode("ascii", "replace"), done.stderr


@pytest.mark.slow
def test_the_demo_learns_though_nobody_reads_its_output(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TINYGRAD_GPT_CACHE", str(tmp_path_factory.mktemp("kernels")))  # compiling prints a line too
    with subprocess.Popen([*tiny.COMMAND, "train", "--out", tmp_path], stdout=-1, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
        try:
            process.wait(600)
        finally:
            process.kill()
    rows = tiny.metrics(tmp_path)
    assert process.returncode == 0 and (tmp_path / "loss.png").exists()
    assert rows[0]["loss"] == pytest.approx(5.55, abs=0.1) and max(row["loss"] for row in rows[-20:]) < 2


@pytest.mark.parametrize("command", ["sample run --device=cpu", "eval run corpus.txt --device=cpu", "analyze run"])
def test_json_carries_its_version(cli, command):
    assert json.loads(cli(*command.split(), "--json").out)["format"] == 1


@pytest.mark.parametrize(
    "command",
    [
        "sample run --device=cpu",
        "eval run corpus.txt --device=cpu",
        "inspect run --prompt=a",
        "export run --out=a.gguf",
    ],
)
def test_a_model_that_has_a_tokenizer_takes_no_other(cli, tmp_path, command):
    from tinygrad_gpt.text import CharTokenizer

    CharTokenizer(sorted(tiny.TEXT)).save(tmp_path)
    assert "its own tokenizer" in cli(*command.split(), "--tokenizer", tmp_path, status=1).err


def test_a_model_that_has_no_tokenizer_takes_one_that_fits(cli, tmp_path):
    from tinygrad_gpt.models import GPT2

    for size, status in ((256, 0), (200, 1)):
        GPT2.from_preset("mini", vocab_size=size, **tiny.SHAPE).save_pretrained(tmp_path)
        printed = cli("sample", tmp_path, "--tokenizer=byte", "--max-new-tokens=1", "--device=cpu", status=status)
    assert "vocabulary of 200" in printed.err


@pytest.mark.parametrize(("assignment", "message"), [("activation=[1]", "must be a string"), ("self=1", "unknown")])
def test_analyze_names_a_bad_field(cli, assignment, message):
    assert message in cli("analyze", "small", "--set", assignment, status=1).err


def test_an_error_with_no_message_is_named_by_its_kind(cli, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    monkeypatch.setattr("tinygrad_gpt.cli.options.open_model", no_memory)
    assert cli("sample", "run", status=1).err == "error: MemoryError\n"


@pytest.mark.filterwarnings("ignore:generation reads the whole window")  # because of `timed`
def test_the_speed_of_prefill_leaves_out_loading_or_says_that_it_does_not(greedy, monkeypatch):
    from types import SimpleNamespace

    from tinygrad_gpt.cli import sample
    from tinygrad_gpt.models import GPT2

    passes, features = [], GPT2.features

    def timed(*arguments):
        passes.append(1 if passes else 50)  # seconds
        return features(*arguments)

    monkeypatch.setattr(GPT2, "features", timed)
    monkeypatch.setattr(sample, "time", SimpleNamespace(perf_counter=lambda: sum(passes)))
    printed = greedy("--interactive", "--max-new-tokens=1", stdin=b"the\ncat\n").err
    assert "first token: 50.00 s" in printed and printed.count("prefill: 3 tokens in 1.00 s, 3.0 tokens/s\n") == 2
    assert passes == [50, 1, 1]
    monkeypatch.setattr(sample, "LONG_PREFILL", 0)
    assert "tokens/s, with loading the kernels" in greedy("--prompt=the", "--max-new-tokens=1").err


def test_control_codes_are_spelled_out_on_a_terminal_and_nowhere_else(greedy, cli, monkeypatch):
    monkeypatch.setattr(Sampler, "choose", lambda *_: 27)
    arguments = ("--prompt=\a", "--max-new-tokens=2", "--num-samples=2")
    assert greedy(*arguments).out == "\a\x1b\x1b\n---\n\a\x1b\x1b\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert greedy(*arguments).out == "\\x07\\x1b\\x1b\n---\n\\x07\\x1b\\x1b\n"
    assert "\\x1b[2J" in cli("eval", "run", "\x1b[2J", status=1).err


def test_piped_text_is_not_passed_over_in_silence(greedy, cli, tmp_path):
    assert "--prompt-file -" in greedy("--max-new-tokens=1", stdin=b"text").err
    assert "--prompt-file -" not in greedy("--max-new-tokens=1", "--prompt=a").err
    for flags in ([], ["--init=run"]):
        assert "give - as TEXT" in cli("train", *flags, f"--out={tmp_path}", stdin=b"text", status=1).err
    assert not any(tmp_path.iterdir())


def test_a_pipe_that_stays_open_and_empty_does_not_stop_a_run(monkeypatch, capsys):
    reading, writing = os.pipe()
    monkeypatch.setattr("tinygrad_gpt.cli.train.PIPE_SECONDS", 0.01)
    with os.fdopen(reading) as stdin, os.fdopen(writing, "w"):
        monkeypatch.setattr(sys, "stdin", stdin)
        with pytest.raises(SystemExit):
            main(["train", "--preset=none", "--device=cpu"])
    assert re.search("input is not read.*unknown preset", capsys.readouterr().err, re.DOTALL)


def test_a_prompt_that_does_not_fit_is_refused_unless_a_cut_is_asked_for(greedy):
    prompt = "the cat sat on a mat and"
    assert "24 tokens, and the model's context holds 16" in (error := greedy("--prompt", prompt, status=1).err)
    assert "--truncate" in error
    assert greedy("--prompt", prompt, "--truncate").out == prompt[:8] + greedy("--prompt", prompt[8:]).out


@pytest.mark.parametrize("command", ["sample run --prompt-file -", "inspect run --prompt-file -", "chat run"])
def test_endless_input_is_refused_with_no_copy(home, monkeypatch, capsys, tmp_path, command):
    class Endless(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            buffer[:] = b"y" * len(buffer)
            return len(buffer)

    (model := load_model(home / "run")).tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    model.save_pretrained(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Endless())))
    monkeypatch.setattr("tempfile.TemporaryDirectory", None)
    with pytest.raises(SystemExit, match="1"):
        main([*command.split(), "--device=cpu"])
    assert "10,000,000 characters" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["index.html", "photo.png", "logo.svg", "thesis.pdf"])
def test_a_page_or_a_plot_replaces_only_our_own_and_holds_no_path(cli, home, tmp_path, name):
    command = (
        ["inspect", "--prompt=a", "--device=cpu"] if name == "index.html" else ["plot", home / "run/metrics.jsonl"]
    )
    (out := tmp_path / name).write_text("Mine, on tinygrad_gpt")
    assert "not written by" in cli(*command, home / "run", "--out", out, status=1).err
    assert out.read_text() == "Mine, on tinygrad_gpt"
    out.unlink()
    for _ in range(2):
        cli(*command, home / "run", "--out", out)
    assert home.name.encode() not in out.read_bytes() and list(tmp_path.iterdir()) == [out]


def test_a_field_that_would_not_be_used_names_the_flag_that_ignores_it(cli, tmp_path):
    (path := tmp_path / "pairs.csv").write_text("prompt,completion,quality\n" + "the, cat,good\n" * 9)
    for command in (
        ["eval", "run"],
        ["prepare", "--out", tmp_path / "a"],
        ["train", *tiny.FLAGS, "--steps=1", "--out", tmp_path / "b"],
    ):
        assert re.search("'quality'.*--ignore-field", cli(*command, path, status=1).err)
        cli(*command, path, "--ignore-field=quality")


def test_a_run_says_what_it_took_before_it_trains(cli, tmp_path):
    (tmp_path / "books").mkdir()
    (tmp_path / "books/a.csv").write_text("id;Body\n" + "1;the cat sat on the mat\n" * 40)
    (tmp_path / "books/cover.jpg").write_bytes(b"\xff\xd8")
    printed = cli(
        "train", tmp_path / "books", "--field=body", *tiny.FLAGS, "--stop-after=1", f"--out={tmp_path / 'run'}"
    ).err
    assert re.search(r"Took the field 'Body': .*a\.csv \(40 records\)\n.*not text: .*cover\.jpg\nModel", printed)
    assert (tmp_path / "run/tokens/tokens.bin").read_bytes() == b"\n".join([b"the cat sat on the mat"] * 40)


@pytest.mark.parametrize("model", ["", "best", "checkpoints/step-0000001"])
@pytest.mark.parametrize("piped", [False, True])
def test_init_with_no_text_goes_on_with_that_runs_text(cli, tmp_path, model, piped):
    records = "".join(json.dumps({"body": line}) + "\n" for line in tiny.TEXT.splitlines()).encode()
    (tmp_path / "a.jsonl").write_bytes(records)
    first = ["-" if piped else tmp_path / "a.jsonl", "--field=body", "--set=data.held_out=0.3", *tiny.FLAGS]
    before = cli(
        "train",
        *first,
        *(["--stop-after=1", "--eval-every=1"] if piped else ["--steps=1"]),
        f"--out={tmp_path / 'a'}",
        stdin=records,
    ).err
    second = ["--init", tmp_path / "a" / model, "--device=cpu", "--set=train.plot=false", "--set=train.sample_tokens=0"]
    after = cli("train", *second, "--steps=1", f"--out={tmp_path / 'b'}").err
    assert re.search(r"[\d,]+ tokens to train on", before)[0] in after


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
@pytest.mark.parametrize("arguments", ["train {}.txt", "train corpus.txt --out {}-run", "train --init {}", "sample {}"])
def test_a_name_that_is_not_utf8_is_refused_at_once(cli, tmp_path, monkeypatch, home, arguments):
    odd = os.fsdecode(b"caf\xe9")
    shutil.copytree(home / "run", tmp_path / odd)
    shutil.copy(home / "corpus.txt", tmp_path / f"{odd}.txt")
    monkeypatch.chdir(tmp_path)
    assert "is not UTF-8; rename it" in cli(*arguments.format(odd).split(), "--device=cpu", status=1).err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_run_whose_name_is_not_utf8_is_plotted(cli, tmp_path):
    odd = shutil.copy("run/metrics.jsonl", tmp_path / os.fsdecode(b"caf\xe9"))
    cli("plot", "run", odd, "--out", tmp_path / "both.svg")
    assert "caf?: training" in (tmp_path / "both.svg").read_text()


def test_hints_can_be_pasted_into_either_kind_of_shell(monkeypatch):
    assert [terminal.quoted(name) for name in ("runs/a", "my runs")] == [
        "runs/a",
        "'my runs'" if os.name != "nt" else '"my runs"',
    ]
    monkeypatch.setattr(terminal, "os", SimpleNamespace(name="nt", sep="\\", fspath=os.fspath))
    assert [terminal.quoted(name) for name in ("C:\\runs\\a", "a&b c", "-a")] == ["C:\\runs\\a", '"a&b c"', ".\\-a"]
