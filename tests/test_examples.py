"""Each example, run as a user runs it."""

import json
import random
import re
import subprocess
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tokenizers

from examples import corpus, gpt, pretrained
from tests import helpers

EXAMPLES = helpers.ROOT / "examples"


def number(label, result):
    return float(re.search(rf"{label} (\d+(\.\d+)?)", result.stdout)[1])


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    command = [EXAMPLES / "train_gpt.py", "--steps=150", "--layers=1", "--batch=4", "--lr=3e-3"]
    command += ["--dtype=bfloat16", "--moments=packed16", "--save-every=5"]
    unbroken = helpers.python(*command, "--checkpoint=a", cwd=tmp_path)
    assert number("Validation loss", unbroken) < 3  # A uniform guess scores 4.6.
    assert "State: " in unbroken.stdout and (tmp_path / "out/loss.png").exists()

    with subprocess.Popen(
        **helpers.python_command(*command, "--checkpoint=b"), cwd=tmp_path
    ) as victim:
        while victim.poll() is None and not any(p.name.isdigit() for p in tmp_path.glob("b/*")):
            time.sleep(0.01)
        time.sleep(random.Random(0).uniform(0, 0.5))
        victim.kill()
    resumed = helpers.python(*command, "--checkpoint=b", cwd=tmp_path)
    assert 0 < number("Resuming after step", resumed) < 150
    with ocp.StandardCheckpointer() as checkpointer:
        helpers.assert_same_bits(
            *(checkpointer.restore(tmp_path / x / "150/default") for x in "ab")
        )

    changed = helpers.python(*command, "--checkpoint=b", "--lr=0.1", cwd=tmp_path, check=False)
    assert changed.stderr.strip().endswith("was saved with --lr 0.003, not 0.1")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"", "is empty"), (b"short", "too short"), (b"\xff\xfe", "not UTF-8")],
)
def test_a_bad_text_gets_a_one_line_error(content, message, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        corpus.split(corpus.characters(corpus.read(tmp_path / "text"))[1], 64)


def test_the_shortest_text_that_is_accepted_works():
    train, held_out = corpus.split(np.arange(650), 64)
    assert corpus.batch(train, 3, 64, 0, 0).shape == (3, 65)
    assert held_out.tolist() == [list(range(585, 650))]


def test_finetuning_a_local_model_lowers_its_loss_and_saves_it(tmp_path):
    source, alphabet = tmp_path / "source", sorted(set(corpus.read(None)))
    source.mkdir()
    model = tokenizers.models.BPE(vocab={c: i for i, c in enumerate(alphabet)}, merges=[])
    tokenizers.Tokenizer(model).save(str(source / "tokenizer.json"))
    config = {
        "vocab_size": len(alphabet),
        "n_positions": 32,
        "n_layer": 1,
        "n_head": 2,
        "n_embd": 16,
    }
    (source / "config.json").write_text(json.dumps(config))
    model = gpt.GPT(**pretrained.dimensions(source))
    params = gpt.init(model, 0)
    pretrained.save(params, source, source)
    helpers.assert_same_bits(pretrained.load(source, model, "float32"), params)

    options = ["--model=source", "--context=32", "--lr=1e-2", "--save=tuned"]
    result = helpers.python(EXAMPLES / "finetune_gpt2.py", *options, cwd=tmp_path)
    assert number("->", result) < number("Held-out loss", result) - 1
    tuned = pretrained.load(tmp_path / "tuned", model, "float32")
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: np.any(a != b), tuned, params)))


def test_all_sharded_modes_train_alike():
    losses, sizes = [], []
    for mode in ("pmap", "fsdp", "zero1"):
        options = [
            f"--mode={mode}",
            "--steps=10",
            "--layers=1",
            "--dtype=float32",
            "--moments=float32",
        ]
        result = helpers.python(EXAMPLES / "train_sharded.py", *options)
        losses.append(number("Final loss", result))
        sizes.append(
            [int(x.replace(",", "")) for x in re.findall(r"([\d,]+) bytes", result.stdout)]
        )
    assert losses == pytest.approx([losses[0]] * 3, abs=2e-4) and losses[0] < 4.2
    np.testing.assert_allclose(
        np.array(sizes) / sizes[0][0], [[1] * 8, [1 / 8] * 8, [1 / 8] * 8], 1e-3
    )


def test_linen():
    assert number("loss", helpers.python(EXAMPLES / "linen_mlp.py")) < 0.01


def test_nnx(nnx):
    assert number("loss", helpers.python(EXAMPLES / "nnx_mlp.py")) < 0.01


def test_the_lesson(tmp_path):
    output = helpers.python(EXAMPLES / "decay_vs_l2.py", cwd=tmp_path).stdout
    adamw, l2, sgd = np.array(re.findall(r"([\d.]+)%", output), float).reshape(3, 2)
    np.testing.assert_allclose([*adamw, *sgd], 100 * (1 - (1 - 1e-4) ** 1000), rtol=2e-3)
    assert l2[0] / l2[1] == pytest.approx(10, rel=0.07)
