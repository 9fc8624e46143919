"""Reads the `state_dict()` of a PyTorch optimizer, in the forms in which it gets saved."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from adamw_jax._leaves.tree import Tree, nearest

type Names = Mapping[Any, str] | Sequence[str] | None

KEYS = {"mu": "exp_avg", "nu": "exp_avg_sq", "nu_max": "max_exp_avg_sq"}
# What torch.compile, FSDP and activation checkpointing add to the names of a module's parameters.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class Entry(NamedTuple):
    """One of PyTorch's parameters. `state` is empty if it has never had a gradient."""

    key: int | str
    name: int | str
    path: str
    group: Mapping[str, Any]
    state: Mapping[str, Any]

    @property
    def step(self) -> int:
        """Fused optimizers, such as Apex's, count in the group."""
        if not self.state:
            return 0
        step = self.state.get("step", self.group.get("step"))
        if step is None:
            raise ValueError(
                f"PyTorch's parameter {self.name!r} has moments, but neither it nor its group has "
                "a 'step'. Add the number of steps taken to each of the param_groups."
            )
        return int(step)


def entries(state_dict: Mapping[str, Any], tree: Tree, names: Names) -> list[Entry]:
    """Each of PyTorch's parameters, in its order, with our path."""
    if "param_groups" not in state_dict:
        state_dict = _unflattened(state_dict)
    if "param_groups" not in state_dict or "state" not in state_dict:
        raise TypeError(
            "An optimizer's state_dict() has 'state' and 'param_groups', but this one starts with "
            f"the keys {list(state_dict)[:3]}. Pass the optimizer's, not the model's or the whole "
            "checkpoint."
        )
    theirs = [
        (key, name, group)
        for group in state_dict["param_groups"]
        for key, name in zip(
            group["params"], group.get("param_names", group["params"]), strict=True
        )
    ]
    states = {str(key): state for key, state in state_dict["state"].items()}  # As JSON has them.
    for stray in sorted(states.keys() - {str(key) for key, _, _ in theirs}):
        raise ValueError(
            f"PyTorch's state has an entry {stray!r}, which none of its param_groups lists. Both "
            "must come from one call of state_dict()."
        )
    for key, _, group in theirs:
        _check_is_adam(group, states.get(str(key), {}))
    if names is not None and not isinstance(names, Mapping):
        if len(names) != len(theirs):
            raise ValueError(
                f"names has {len(names)} paths, for {len(theirs)} parameters in PyTorch."
            )
        names = {key: path for (key, _, _), path in zip(theirs, names, strict=True)}
    paths, found = set(tree.names), {}
    for key, name, group in theirs:
        path = _path(key, name, names or {}, paths)
        if path is None or path not in paths:
            raise ValueError(
                f"PyTorch's parameter {name!r} has no leaf at the path {path!r}."
                f"{nearest(str(path or name), tree.names)} Give its path in names; an optimizer "
                "that was built without named_parameters() knows it by its index alone."
            )
        if path in found:
            raise ValueError(f"names sends two of PyTorch's parameters to {path!r}.")
        found[path] = Entry(key, name, path, group, states.get(str(key), {}))
    return list(found.values())


def _path(key: Any, name: Any, names: Mapping[Any, str], paths: set[str]) -> str | None:
    if not isinstance(name, str):
        return names.get(key)
    bare = _WRAPPERS.sub("", name)
    spellings = (name, bare, bare.removeprefix("module."))  # That one is DDP's, or the model's own.
    given = [names[x] for x in (*spellings, key) if x in names]
    guesses = [path for x in spellings for path in (x, x.replace(".", "/")) if path in paths]
    return [*given, *guesses, bare.replace(".", "/")][0]


def _unflattened(flat: Mapping[str, Any]) -> Mapping[str, Any]:
    """Distributed checkpoints have keys such as `state.fc.weight.exp_avg`, after any prefix."""
    prefixes = {
        str(key).partition("param_groups.")[0] for key in flat if "param_groups." in str(key)
    }
    if len(prefixes) > 1:
        raise ValueError(
            f"This checkpoint holds several optimizers, under {sorted(prefixes)}. Pass one's keys."
        )
    if not prefixes:
        return flat
    pattern = re.compile(re.escape(prefixes.pop()) + r"(state|param_groups)\.(.+)\.(\w+)")
    found: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        if match := pattern.fullmatch(str(key)):
            found[match[1]].setdefault(match[2], {})[match[3]] = value
    # They keep either the groups, by number, or a copy of its group for each parameter, by name.
    groups = [
        group if "params" in group else group | {"params": [name], "param_names": [name]}
        for name, group in found["param_groups"].items()
    ]
    return {"state": found["state"], "param_groups": groups}


def _check_is_adam(group: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """A state_dict names no class. Of PyTorch's own, only Adam and AdamW have `amsgrad`."""
    if unknown := sorted(state.keys() - {"step", *KEYS.values()}):
        sign = f"it keeps {', '.join(map(repr, unknown))}, for which Adam has no place"
    elif "betas" not in group:
        sign = "its groups have no 'betas'"
    elif "amsgrad" not in group and "maximize" in group:
        sign = "its groups have no 'amsgrad'"
    elif state and (missing := sorted({KEYS["mu"], KEYS["nu"]} - state.keys())):
        sign = f"it keeps no {missing[0]!r}"
    elif not group.get("bias_correction", group.get("correct_bias", True)):
        sign = "it has no bias correction"
    else:
        return
    raise ValueError(
        f"PyTorch's optimizer is not an Adam or an AdamW: {sign}. The run of an SGD, Adamax, NAdam "
        "or RAdam cannot go on as Adam's, so move the weights alone, and start a fresh state."
    )
