"""Each example, run as a user runs it, and the modules that the examples share."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import time
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import tokenizers
from jax.experimental.compilation_cache import compilation_cache

from examples import corpus, flags, gpt, llama, pretrained
from tests import helpers

EXAMPLES = helpers.ROOT / "examples"
ALPHABET = sorted(set(corpus.read(None)))
LLAMA = {
    "model_type": "llama",
    "vocab_size": len(ALPHABET),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
    "rope_theta": 100.0,
}


@pytest.fixture(scope="module", autouse=True)
def settings(tmp_path_factory):
    """Most of an example's time is compilation, so the runs share what they compile."""
    new = {
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    old = {name: getattr(jax.config, name) for name in new}
    configure(new)
    yield new
    configure(old)


def configure(settings):
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script in `tmp_path`, and returns its output. A new process would import for 5 s."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("MPLBACKEND", "agg")
    (tmp_path / "short.txt").write_text(corpus.read(None)[:20_500], encoding="utf-8")

    def run(script, *options):
        monkeypatch.setattr(sys, "argv", [script, *options])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    yield run
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")


def number(label, output):
    return float(re.search(rf"{label} (\d+(\.\d+)?)", output)[1])


def one_line(message):
    return pytest.raises(SystemExit, match=rf"\Aerror: .*{message}.*\Z")


def describe(folder, config):
    """A model's folder without its weights. Each character is a token."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    model = tokenizers.models.BPE(vocab={c: i for i, c in enumerate(ALPHABET)}, merges=[])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.enable_truncation(8)  # Some published tokenizers do, and it must not cut the text.
    tokenizer.save(str(folder / "tokenizer.json"))


def write_llama(folder, **changes):
    """A random Llama in two shards, written without the code under test. Returns its tensors."""
    config = LLAMA | changes
    describe(folder, config)
    head = config.get("head_dim", 8)
    layer = {
        "input_layernorm": (32,),
        "self_attn.q_proj": (4 * head, 32),
        "self_attn.k_proj": (2 * head, 32),
        "self_attn.v_proj": (2 * head, 32),
        "self_attn.o_proj": (32, 4 * head),
        "post_attention_layernorm": (32,),
        "mlp.gate_proj": (48, 32),
        "mlp.up_proj": (48, 32),
        "mlp.down_proj": (32, 48),
    }
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (len(ALPHABET), 32), "model.norm": (32,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (len(ALPHABET), 32)
    rng = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": rng.normal("norm" in name, 0.2, shape).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }
    places = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        shard = {name: x for name, x in tensors.items() if places[name] == file}
        safetensors.numpy.save_file(shard, folder / file, {"format": "pt"})
    (folder / pretrained.INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return tensors


def load_llama(folder, dtype="float32"):
    model = llama.from_config(pretrained.config(folder, llama.SUPPORTED), dtype)
    return model, llama.load(model, pretrained.reader(folder), dtype)


def assert_transformers_agrees(folder):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Theirs.
        torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
        theirs, report = transformers.LlamaForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
    assert not any(report.values())  # No tensor is missing, or left over.
    windows = np.random.default_rng(0).integers(len(ALPHABET), size=(2, 33))
    expected = theirs(torch.tensor(windows[:, :-1])).logits.detach().numpy()
    # The logits are near 1, so this allows float32's rounding alone.
    np.testing.assert_allclose(llama.logits(*load_llama(folder), windows), expected, atol=1e-4)


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(run, settings, tmp_path):
    options = ["--steps=300", "--layers=1", "--batch=4", "--lr=3e-3"]
    options += ["--dtype=bfloat16", "--moments=packed16", "--text=short.txt"]
    unbroken = run("train_gpt.py", *options, "--checkpoint=a")
    assert number("Validation loss", unbroken) < 3  # A uniform guess scores over 4.
    assert "State: " in unbroken and (tmp_path / "out/loss.png").exists()

    # It saves at each step, so the kill most likely cuts a checkpoint short.
    command = [EXAMPLES / "train_gpt.py", *options, "--checkpoint=b", "--save-every=1"]
    # The number of devices can change the order of XLA's sums.
    shared = [*settings, "jax_num_cpu_devices"]
    env = {name.upper(): str(jax.config.values[name]) for name in shared}
    with subprocess.Popen(**helpers.python_command(*command, **env)) as victim:
        while victim.poll() is None and not any(p.name.isdigit() for p in tmp_path.glob("b/*")):
            time.sleep(0.01)
        time.sleep(0.3)
        victim.kill()
    resumed = run("train_gpt.py", *options, "--checkpoint=b")
    assert 0 < number("Resuming after step", resumed) < 300
    with ocp.StandardCheckpointer() as checkpointer:
        helpers.assert_same_bits(
            *(checkpointer.restore(tmp_path / x / "300/default") for x in "ab")
        )

    with one_line("was saved with --lr 0.003, not 0.1"):
        run("train_gpt.py", *options, "--checkpoint=b", "--lr=0.1")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"", "is empty"), (b"short", "too short"), (b"\xff\xfe", "not UTF-8")],
)
def test_a_bad_text_gets_a_one_line_error(content, message, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with one_line(message):
        corpus.split(corpus.characters(corpus.read(tmp_path / "text"))[1], 64)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--steps=0", "--steps: 0 is not a whole number of at least 1"),
        ("--seed=-1", "--seed: -1 is not a whole number from 0"),
        ("--lr=nan", "--lr: nan is not a positive number"),
        ("--plot=loss.txt", "--plot: loss.txt does not end in .png"),
        ("--save=.", "--save: . is not empty"),
        ("--save=file/below", "--save: cannot make file/below"),
    ],
)
def test_a_bad_flag_gets_a_one_line_error(option, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    parser = flags.Parser("", steps=1, lr=1.0, dtype="float32", moments="float32")
    for name, kind in ("seed", flags.seed), ("plot", flags.picture), ("save", flags.empty_folder):
        parser.add_argument(f"--{name}", type=kind)
    with one_line(message):
        parser.parse_args([option])


def test_the_shortest_text_that_is_accepted_works():
    train, held_out = corpus.split(np.arange(650), 64)
    assert corpus.batch(train, 3, 64, 0, 0).shape == (3, 65)
    assert held_out.tolist() == [list(range(585, 650))]


@pytest.mark.parametrize("letters", [65, 256, 257])
def test_characters_take_at_most_two_bytes_each_and_spell_the_text(letters):
    text = "".join(map(chr, range(32, 32 + letters))) * 500
    tracemalloc.start()
    alphabet, tokens = corpus.characters(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * len(text) + 50_000  # The rest is the alphabet's.
    assert "".join(alphabet[tokens]) == text


def test_finetuning_a_local_gpt2_lowers_its_loss_and_saves_it(run, tmp_path):
    source = tmp_path / "source"
    config = {"n_positions": 32, "n_layer": 1, "n_head": 2, "n_embd": 16}
    config["vocab_size"] = len(ALPHABET)
    describe(source, config)
    model = gpt.from_config(config)
    params = gpt.init(model, 0)
    safetensors.numpy.save_file(gpt.to_tensors(params), source / "model.safetensors")
    helpers.assert_same_bits(gpt.load(model, pretrained.reader(source), "float32"), params)

    output = run("finetune_gpt2.py", "--model=source", "--context=32", "--lr=1e-2", "--save=tuned")
    assert number("->", output) < number("Held-out loss", output) - 1
    tuned = gpt.load(model, pretrained.reader(tmp_path / "tuned"), "float32")
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: np.any(a != b), tuned, params)))


LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": False, "head_dim": 16, "rope_scaling": LLAMA_3},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    ],
    ids=["untied", "tied"],
)
def test_the_llama_has_the_logits_of_transformers(changes, tmp_path):
    write_llama(tmp_path / "model", **changes)
    assert_transformers_agrees(tmp_path / "model")


def test_a_llama_learns_with_release_and_resumes_to_the_same_weights(run, tmp_path):
    write_llama(tmp_path / "model")
    options = ["--model=model", "--text=short.txt", "--context=32", "--lr=1e-2", "--steps=40"]
    options += ["--release", "--checkpoint=run", "--save-every=30"]
    output = run("finetune_llama.py", *options, "--save=unbroken")
    assert output.startswith("A step needs")
    assert 4 < number("in all:", output) < 4.1  # 2 bytes of weight, 2 of state, and the counters.
    assert number("after:", output) < number("before:", output) - 1

    shutil.rmtree(tmp_path / "run/40")
    assert "Resuming after step 30" in run("finetune_llama.py", *options, "--save=resumed")
    helpers.assert_same_bits(*(load_llama(tmp_path / x)[1] for x in ("unbroken", "resumed")))


def test_lora_changes_only_the_projections_and_transformers_loads_them(run, tmp_path):
    before = write_llama(tmp_path / "model", tie_word_embeddings=False)
    options = ["--model=model", "--text=short.txt", "--context=32", "--lr=2e-2", "--steps=40"]
    output = run("finetune_llama.py", *options, "--lora=4", "--microbatches=2", "--save=tuned")
    assert number("after:", output) < number("before:", output) - 1
    after = safetensors.numpy.load_file(tmp_path / "tuned/model.safetensors")
    assert {name: np.any(x != before[name]) for name, x in after.items()} == {
        name: "_proj" in name for name in before
    }
    assert_transformers_agrees(tmp_path / "tuned")


def test_merging_adapters_keeps_the_logits(tmp_path):
    write_llama(tmp_path / "model")
    model, params = load_llama(tmp_path / "model")
    params = llama.add_lora(params, rank=4, seed=0)
    rng, windows = np.random.default_rng(0), np.arange(66).reshape(2, 33)
    for adapter in params["layers"]["lora"].values():
        adapter["b"] = rng.normal(0, 0.2, adapter["b"].shape).astype(np.float32)
    merged = llama.logits(model, llama.merge_lora(params), windows)
    np.testing.assert_allclose(merged, llama.logits(model, params, windows), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "qwen2"}, [], "model_type='qwen2'; only 'llama' is supported"),
        ({"attention_bias": True}, [], "attention_bias=True"),
        ({"rope_scaling": {"type": "yarn"}}, [], "rope_type='yarn'"),
        ({}, ["--context=65"], "--context 65 is more than this model's 64"),
        ({"vocab_size": 50}, ["--context=8"], "but config.json has vocab_size=50"),
        ({}, ["--microbatches=3"], "--microbatches 3 does not divide --batch 2"),
        ({}, ["--microbatches=2", "--release"], "use one of the two"),
    ],
)
def test_what_is_unsupported_is_refused_before_the_weights(
    changes, options, message, run, tmp_path
):
    describe(tmp_path / "model", LLAMA | changes)
    with one_line(message):
        run("finetune_llama.py", "--model=model", "--text=short.txt", *options)


def test_a_llama_is_saved_as_it_was_loaded(tmp_path):
    tensors = write_llama(tmp_path / "model", tie_word_embeddings=False)
    helpers.assert_same_bits(
        llama.to_tensors(load_llama(tmp_path / "model", "bfloat16")[1]), tensors
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"intermediate_size": 40}, r"down_proj.weight has shape \(32, 48\), but config.json"),
        ({"num_hidden_layers": 3}, "have no model.layers.2.mlp.down_proj.weight"),
        (b"cut short", "cannot read .*model-00002-of-00002.safetensors"),
        (None, "has no model-00002-of-00002.safetensors"),
    ],
    ids=["shape", "tensor", "broken shard", "missing shard"],
)
def test_bad_weights_get_a_one_line_error(damage, message, tmp_path):
    write_llama(tmp_path / "model", **damage if isinstance(damage, dict) else {})
    shard = tmp_path / "model/model-00002-of-00002.safetensors"
    if damage is None:
        shard.unlink()
    elif isinstance(damage, bytes):
        shard.write_bytes(damage)
    with one_line(message):
        load_llama(tmp_path / "model")


def test_all_sharded_modes_train_alike(run):
    losses, sizes = [], []
    options = ["--steps=10", "--layers=1", "--dtype=float32", "--moments=float32"]
    for mode in ("pmap", "fsdp", "zero1"):
        output = run("train_sharded.py", f"--mode={mode}", *options)
        losses.append(number("Final loss", output))
        sizes.append([int(x.replace(",", "")) for x in re.findall(r"([\d,]+) bytes", output)])
    assert losses == pytest.approx([losses[0]] * 3, abs=2e-4) and losses[0] < 4.2
    np.testing.assert_allclose(
        np.array(sizes) / sizes[0][0], [[1] * 8, [1 / 8] * 8, [1 / 8] * 8], 1e-3
    )


def test_linen(run):
    assert number("loss", run("linen_mlp.py")) < 0.01


def test_nnx(run):
    assert number("loss", run("nnx_mlp.py")) < 0.01


def test_the_lesson(run):
    adamw, l2, sgd = np.array(re.findall(r"([\d.]+)%", run("decay_vs_l2.py")), float).reshape(3, 2)
    np.testing.assert_allclose([*adamw, *sgd], 100 * (1 - (1 - 1e-4) ** 1000), rtol=2e-3)
    assert l2[0] / l2[1] == pytest.approx(10, rel=0.07)
