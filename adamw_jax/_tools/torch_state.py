"""Moves a run to and from `torch.optim.AdamW`. Only methods of the given tensors are used."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import optax

from adamw_jax._engine.plan import recording_plans
from adamw_jax._leaves.selectors import Selector
from adamw_jax._leaves.tree import PyTree, Tree, nearest
from adamw_jax._tools import moments
from adamw_jax._tools.convert import fill
from adamw_jax._tools.inspection import Treatment, treatments

Names: TypeAlias = Mapping[Any, str] | Sequence[str] | None
Layout: TypeAlias = Sequence[int] | Callable[[np.ndarray], np.ndarray]
Transposes: TypeAlias = Selector | Iterable[str] | Mapping[str, Layout]

_KEYS = {"mu": "exp_avg", "nu": "exp_avg_sq", "nu_max": "max_exp_avg_sq"}


class _Entry(NamedTuple):
    key: int
    path: str
    group: Mapping[str, Any]


def from_torch(
    tx: optax.GradientTransformation,
    state_dict: Mapping[str, Any],
    params: PyTree,
    names: Names = None,
    *,
    transpose: Transposes = (),
    check_hyperparams: bool = True,
) -> PyTree:
    """Returns a state for `tx` that goes on from the `state_dict()` of a PyTorch AdamW or Adam.

    Args:
        names: Our path for each of PyTorch's parameters: a mapping from its name (or its index,
            if the optimizer was given no names), or a list in the order of its groups.
            By default a name's dots become slashes.
        transpose: The paths, or a selector, of the leaves whose axes PyTorch has in reverse, as
            in every `nn.Linear`. Or a mapping from a path to the `axes` of `numpy.transpose` that
            turn PyTorch's layout into ours, or to a function that rearranges the array.
        check_hyperparams: Pass False if `tx` is meant to differ in betas, eps or decay.
    """
    tree = Tree(params)
    entries, layouts = _entries(state_dict, tree, names), _layouts(transpose, tree)
    with recording_plans() as plans:
        fresh = tx.init(params)
    treated = treatments(plans)
    entries = [e for e in entries if treated.get(e.path, Treatment()).trained]
    states = {e.path: state_dict["state"].get(e.key, {}) for e in entries}
    steps = {int(state.get("step", 0)): path for path, state in states.items()}
    if len(steps) > 1:
        where = ", ".join(f"{path!r} at {step}" for step, path in steps.items())
        raise ValueError(
            f"PyTorch's parameters are at different steps ({where}), and one count cannot carry "
            "that. A parameter that never had a gradient can go in a Group with frozen=True."
        )
    count = next(iter(steps), 0)
    if check_hyperparams:
        _check_hyperparams(entries, treated, count)
    if entries and count == 0:
        return fresh
    saved = {
        path: {
            ours: _rearrange(_to_numpy(state[theirs]), layouts.get(path), path, back=False)
            for ours, theirs in _KEYS.items()
            if theirs in state
        }
        for path, state in states.items()
    }
    return fill(fresh, count, saved, params)  # type: ignore[arg-type]


def to_torch(
    tx: optax.GradientTransformation,
    state: PyTree,
    params: PyTree,
    optimizer: Any,
    names: Names = None,
    *,
    transpose: Transposes = (),
    check_hyperparams: bool = True,
) -> dict[str, Any]:
    """Returns what `optimizer.load_state_dict` needs to go on from `state`, which is `tx`'s.

    `optimizer` is a PyTorch AdamW, which is not changed. The other arguments are the same as for
    `from_torch`, except that a function in `transpose` now turns our layout into PyTorch's.
    """
    tree, template = Tree(params), optimizer.state_dict()
    entries, layouts = _entries(template, tree, names), _layouts(transpose, tree)
    count, trees = moments.read(state)
    saved = moments.by_path(trees)
    for path in saved.keys() - {e.path for e in entries}:
        raise ValueError(f"{path!r} has moments, but no parameter in PyTorch's optimizer.")
    if check_hyperparams:
        with recording_plans() as plans:
            tx.init(params)
        _check_hyperparams([e for e in entries if e.path in saved], treatments(plans), int(count))

    result = {}
    tensors = (p for group in optimizer.param_groups for p in group["params"])
    for entry, p in zip(entries, tensors, strict=True):
        if entry.path not in saved:
            if p.requires_grad:
                raise ValueError(f"{entry.path!r} has no moments: set requires_grad=False on it.")
            continue
        if ("nu_max" in saved[entry.path]) != entry.group["amsgrad"]:
            raise ValueError(
                f"For {entry.path!r}, only one of the two optimizers has amsgrad=True."
            )
        result[entry.key] = {"step": p.new_empty(0).cpu().float().new_tensor(int(count))}
        for ours, x in saved[entry.path].items():
            array = _rearrange(np.array(x), layouts.get(entry.path), entry.path, back=True)
            if array.shape != tuple(p.shape):
                raise ValueError(
                    f"The {ours} of {entry.path!r} has shape {array.shape}, but PyTorch's "
                    f"parameter has shape {tuple(p.shape)}. Is a transpose missing?"
                )
            result[entry.key][_KEYS[ours]] = p.new_tensor(np.array(array, order="C"))
    return template | {"state": result}


def _entries(state_dict: Mapping[str, Any], tree: Tree, names: Names) -> list[_Entry]:
    """Each of PyTorch's parameters, in its order, with our path."""
    if "param_groups" not in state_dict:
        raise TypeError(
            "There is no 'param_groups': pass the optimizer's state_dict(), not the model's."
        )
    theirs = [
        (key, name, group)
        for group in state_dict["param_groups"]
        for key, name in zip(
            group["params"], group.get("param_names", group["params"]), strict=True
        )
    ]
    if names is not None and not isinstance(names, Mapping):
        if len(names) != len(theirs):
            raise ValueError(
                f"names has {len(names)} paths, for {len(theirs)} parameters in PyTorch."
            )
        names = {key: path for (key, _, _), path in zip(theirs, names, strict=True)}
    paths, entries = set(tree.names), {}
    for key, name, group in theirs:
        path = (names or {}).get(name, (names or {}).get(key))
        if path is None and isinstance(name, str):
            path = name if name in paths else name.replace(".", "/")
        if path not in paths:
            raise ValueError(
                f"PyTorch's parameter {name!r} has no leaf at the path {path!r}."
                f"{nearest(str(path or name), tree.names)} Give its path in names; an optimizer "
                "that was built without named_parameters() knows it by its index alone."
            )
        if path in entries:
            raise ValueError(f"names sends two of PyTorch's parameters to {path!r}.")
        entries[path] = _Entry(key, path, group)
    return list(entries.values())


def _layouts(transpose: Transposes, tree: Tree) -> Mapping[str, Layout]:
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


def _rearrange(x: np.ndarray, layout: Layout | None, path: str, *, back: bool) -> np.ndarray:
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


def _to_numpy(x: Any) -> np.ndarray:
    if hasattr(x, "detach"):  # NumPy has no bfloat16.
        x = (x.float() if x.element_size() == 2 else x).detach().cpu().numpy()
    return np.asarray(x)


def _check_hyperparams(
    entries: Sequence[_Entry], treated: Mapping[str, Treatment], count: int
) -> None:
    for _, path, group in entries:
        t = treated.get(path, Treatment())
        if "moments" not in t.hyperparams:
            raise ValueError(
                f"{path!r} is not trained by an Adam of this package, so its "
                "hyperparameters cannot be compared. Pass check_hyperparams=False."
            )
        own = t.hyperparams
        decay = own.get("weight_decay", 0.0)
        decay = decay(count) if callable(decay) else decay
        pairs = {
            "b1": (group["betas"][0], own["b1"]),
            "b2": (group["betas"][1], own["b2"]),
            "eps": (group["eps"], own["eps"]),
            "weight_decay": (group["weight_decay"], decay),
            "maximize": (group.get("maximize", False), False),
            "nesterov": (False, own["nesterov"]),
            "eps_root": (0.0, own["eps_root"]),
        }
        if decay:
            pairs["decoupled_weight_decay"] = (
                group.get("decoupled_weight_decay", t.decoupled),
                t.decoupled,
            )
        differences = [
            f"{name} is {theirs} in PyTorch and {ours} in tx"
            for name, (theirs, ours) in pairs.items()
            if not math.isclose(float(theirs), float(ours), rel_tol=1e-6)  # type: ignore[arg-type]
        ]
        if differences:
            raise ValueError(
                f"For {path!r}, {'; '.join(differences)}. Make them agree (mask=None decays every "
                "leaf), or pass check_hyperparams=False if the change is meant."
            )
