"""Draws the README's plot from what `benchmarks.speed` saved."""

import json
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    rows = json.loads(Path("out/speed-gpt2-clip.json").read_text())["rows"]
    rows.sort(key=lambda row: -row["ms"])
    names = [row["optimizer"] for row in rows]
    colours = ["tab:blue" if name.startswith("adamw_jax") else "tab:gray" for name in names]
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    for axis, key, label in zip(
        axes,
        ("ms", "state B/param"),
        ("ms a step", "bytes of state a parameter"),
        strict=True,
    ):
        axis.bar_label(
            axis.barh(names, [row[key] for row in rows], color=colours), fmt="%.0f", padding=2
        )
        axis.set_xlabel(label)
        axis.spines[["top", "right"]].set_visible(False)
    figure.suptitle("GPT-2 124M, with clipping")
    figure.savefig("out/speed.png", dpi=110)


if __name__ == "__main__":
    main()
