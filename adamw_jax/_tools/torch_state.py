"""Moves a run to and from `torch.optim.AdamW`. Only methods of the given tensors are used."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optax

from adamw_jax._engine.plan import recording_plans
from adamw_jax._leaves.tree import PyTree, Tree
from adamw_jax._tools import betas, moments, packed8_grid, torch_dict, torch_layout, windows
from adamw_jax._tools.convert import fill
from adamw_jax._tools.inspection import Treatment, treatments
from adamw_jax._tools.torch_dict import KEYS, Entry, Names
from adamw_jax._tools.torch_layout import Transposes, rearrange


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
        check_hyperparams: Pass False if `tx` is meant to differ in betas, eps or decay. Under
            other betas the moments are corrected, so that the steps keep their size.
    """
    tree = Tree(params)
    entries = torch_dict.entries(state_dict, tree, names)
    with recording_plans() as plans:
        fresh = tx.init(params)
    treated = treatments(plans)
    entries = [e for e in entries if treated.get(e.path, Treatment()).trained]
    layouts = torch_layout.layouts(transpose, tree, entries)
    steps = {e.step: e.path for e in entries}
    if len(steps) > 1:
        where = ", ".join(f"{path!r} at {step}" for step, path in steps.items())
        raise ValueError(
            f"PyTorch's parameters are at different steps ({where}), and one count cannot carry "
            "that. A parameter that never had a gradient can go in a Group with frozen=True."
        )
    count = next(iter(steps), 0)
    if check_hyperparams:
        _check_hyperparams(entries, treated, count)
    saved: dict[str, Any] = {
        e.path: {
            ours: rearrange(_to_numpy(e.state[theirs]), layouts.get(e.path), e.path, back=False)
            for ours, theirs in KEYS.items()
            if theirs in e.state
        }
        for e in entries
    }
    if entries and count == 0:
        for path in (path for path, found in saved.items() if any(map(np.any, found.values()))):
            raise ValueError(
                f"{path!r} has moments in PyTorch, but its 'step' is 0. Set that to the number of "
                "steps taken."
            )
        return fresh
    new_betas = betas.of(tx, plans, fresh, params)
    saved = betas.corrected(saved, count, _betas(entries), new_betas)
    return fill(packed8_grid.fitted(fresh, count, new_betas), count, saved, params)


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
    entries = torch_dict.entries(template, tree, names)
    if not all("amsgrad" in e.group for e in entries):  # Others may keep the step elsewhere.
        raise TypeError(f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim.AdamW.")
    count, trees = moments.read(state)
    saved = moments.by_path(trees)
    for path in saved.keys() - {e.path for e in entries}:
        raise ValueError(f"{path!r} has moments, but no parameter in PyTorch's optimizer.")
    windows.check_none_is_dropped(state, ())
    trained = [e for e in entries if e.path in saved]
    layouts = torch_layout.layouts(transpose, tree, trained)
    with recording_plans() as plans:
        tx.init(params)
    if check_hyperparams:
        _check_hyperparams(trained, treatments(plans), int(count))
    saved = betas.corrected(saved, int(count), betas.of(tx, plans, state, params), _betas(entries))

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
            array = rearrange(np.array(x), layouts.get(entry.path), entry.path, back=True)
            if array.shape != tuple(p.shape):
                raise ValueError(
                    f"The {ours} of {entry.path!r} has shape {array.shape}, but PyTorch's "
                    f"parameter has shape {tuple(p.shape)}. Is a transpose missing?"
                )
            if ours == "nu" and str(p.dtype) == "torch.float16":
                moments.check_fits_float16(array, entry.path, float(entry.group["eps"]))
            # A clone has the parameter's strides, and a fused step walks both in memory's order.
            tensor = p.detach().clone().copy_(p.new_tensor(np.array(array, order="C")))
            result[entry.key][KEYS[ours]] = tensor
    return template | {"state": result}


def _betas(entries: Sequence[Entry]) -> betas.Betas:
    return {e.path: [float(beta) for beta in e.group["betas"][:2]] for e in entries}


def _to_numpy(x: Any) -> np.ndarray:
    if hasattr(x, "full_tensor"):  # A DTensor, of which this process holds one shard.
        x = x.full_tensor()
    if hasattr(x, "detach"):  # NumPy has no bfloat16.
        x = (x.float() if x.element_size() == 2 else x).detach().cpu().numpy()
    return np.asarray(x)


def _check_hyperparams(
    entries: Sequence[Entry], treated: Mapping[str, Treatment], count: int
) -> None:
    for _, _, path, group, _ in entries:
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
