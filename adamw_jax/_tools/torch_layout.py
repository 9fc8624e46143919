"""How PyTorch's arrays are arranged, beside ours."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from adamw_jax._leaves.selectors import Selector
from adamw_jax._leaves.tree import Tree, nearest
from adamw_jax._tools.torch_dict import Entry

type Layout = Sequence[int] | Callable[[np.ndarray], np.ndarray]
type Transposes = Selector | Iterable[str] | Mapping[str, Layout]


def layouts(transpose: Transposes, tree: Tree, entries: Sequence[Entry]) -> Mapping[str, Layout]:
    """By path. A square matrix fits either way, so it is checked against the others of its kind."""
    given = _given(transpose, tree)
    shapes = dict(zip(tree.names, tree.shapes, strict=True))
    matrices = [e for e in entries if len(shapes[e.path]) == 2 and min(shapes[e.path]) > 1]
    squares = [e for e in matrices if shapes[e.path][0] == shapes[e.path][1]]
    # An oblong matrix shows its layout by its shape.
    oblongs = {e.path for e in matrices} - {e.path for e in squares}
    for entry in (e for e in squares if e.path not in given):
        key = entry.path.rpartition("/")[2]
        peers = [path in given for path in oblongs if path.rpartition("/")[2] == key]
        is_linear = key == "kernel" and str(entry.name).endswith("weight")
        if all(peers) if peers else is_linear:
            raise ValueError(
                f"{entry.path!r} is square, so its shape does not show whether PyTorch holds it "
                f"transposed, as it does a Linear's weight. Name it in transpose if so, and "
                f"otherwise give its axes as they are: transpose={{{entry.path!r}: (0, 1), ...}}."
            )
    return given


def _given(transpose: Transposes, tree: Tree) -> Mapping[str, Layout]:
    if isinstance(transpose, Selector):
        transpose = [n for n, flag in zip(tree.names, transpose.resolve(tree), strict=True) if flag]
    if not isinstance(transpose, Mapping):
        paths = [transpose] if isinstance(transpose, str) else list(transpose)
        ranks = dict(zip(tree.names, map(len, tree.shapes), strict=True))
        for path in (path for path in paths if ranks.get(path, 0) > 2):
            raise ValueError(
                f"{path!r} has rank {ranks[path]}, so give its axes: for a Flax convolution, "
                f"transpose={{{path!r}: (2, 3, 1, 0)}}."
            )
        transpose = dict.fromkeys(paths, np.transpose)
    for path in transpose.keys() - set(tree.names):
        raise ValueError(f"transpose names {path!r}, which is no leaf.{nearest(path, tree.names)}")
    return transpose


def rearrange(x: np.ndarray, layout: Layout | None, path: str, *, back: bool) -> np.ndarray:
    if np.iscomplexobj(x):
        raise ValueError(
            f"{path!r} is complex. PyTorch keeps a second moment for each component, and this "
            "package one for the modulus, so the run cannot be carried."
        )
    if layout is None or callable(layout):
        return layout(x) if layout else x
    if sorted(layout) != list(range(x.ndim)):
        raise ValueError(f"transpose gives {path!r} the axes {layout}, but its shape is {x.shape}.")
    return x.transpose(np.argsort(layout).tolist() if back else layout)
