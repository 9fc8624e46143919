"""PyTorch's states in their many forms are carried whole, or refused for their true cause."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adamw_jax as aj
from tests.helpers import assert_same_bits

TX = aj.adamw(0.01, b2=0.999, weight_decay=0.01, mask=None)
PARAMS = {"fc": {"weight": jnp.zeros((3, 2)), "bias": jnp.zeros(3)}}


def trained(torch, kind="AdamW", prefix="", **options):
    """Seven steps, on a constant gradient."""
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(2, 3)})
    named = [(prefix + name, p) for name, p in model.named_parameters()]
    optimizer = getattr(torch.optim, kind)(named, lr=0.01, **options)
    model["fc"](torch.tensor([1.0, 2.0])).sum().backward()
    for _ in range(7):
        optimizer.step()
    return model, optimizer


def assert_is_carried(saved, optimizer):
    state = aj.from_torch(TX, saved, PARAMS)
    theirs = optimizer.state_dict()["state"][0]
    assert state.count == 7
    np.testing.assert_array_equal(state.mu["fc"]["weight"], theirs["exp_avg"])
    np.testing.assert_array_equal(state.nu["fc"]["weight"], theirs["exp_avg_sq"])


@pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, {}) for kind in ("NAdam", "RAdam", "Adamax", "SGD", "RMSprop")]
    + [("SGD", {"momentum": 0.9})],
)
def test_another_optimizer_is_not_taken_for_adam(torch, kind, options):
    _, optimizer = trained(torch, kind, **options)
    with pytest.raises(ValueError, match="not an Adam or an AdamW"):
        aj.from_torch(TX, optimizer.state_dict(), PARAMS, check_hyperparams=False)
    with pytest.raises(ValueError, match="not an Adam or an AdamW"):
        aj.to_torch(TX, TX.init(PARAMS), PARAMS, optimizer, check_hyperparams=False)


def test_a_step_that_is_kept_in_the_groups_is_found(torch):
    _, optimizer = trained(torch)
    saved = copy.deepcopy(optimizer.state_dict())
    for state in saved["state"].values():
        del state["step"]
    with pytest.raises(ValueError, match="neither it nor its group has a 'step'"):
        aj.from_torch(TX, saved, PARAMS)
    saved["param_groups"][0]["step"] = 0
    with pytest.raises(ValueError, match="its 'step' is 0"):
        aj.from_torch(TX, saved, PARAMS)
    saved["param_groups"][0]["step"] = 7
    assert_is_carried(saved, optimizer)


def test_saved_moments_under_other_keys_never_give_an_empty_state(torch):
    _, optimizer = trained(torch)
    saved = optimizer.state_dict()
    assert_is_carried(json.loads(json.dumps(saved, default=torch.Tensor.tolist)), optimizer)
    renamed = saved | {"state": {f"p{key}": state for key, state in saved["state"].items()}}
    with pytest.raises(ValueError, match="'p0', which none of its param_groups lists"):
        aj.from_torch(TX, renamed, PARAMS)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "_orig_mod.module."])
def test_names_from_a_compiled_or_distributed_model_are_understood(torch, prefix):
    _, optimizer = trained(torch, prefix=prefix)
    assert_is_carried(optimizer.state_dict(), optimizer)


@pytest.mark.parametrize("flatten", [False, True])
def test_a_distributed_checkpoint_loads(torch, flatten):
    dcp = pytest.importorskip("torch.distributed.checkpoint.state_dict")
    model, optimizer = trained(torch)
    options = dcp.StateDictOptions(flatten_optimizer_state_dict=flatten)
    assert_is_carried(dcp.get_optimizer_state_dict(model, optimizer, options=options), optimizer)


def test_the_keys_of_a_distributed_checkpoint_on_disk_load(torch):
    _, optimizer = trained(torch)
    saved = optimizer.state_dict()
    (group,) = saved["param_groups"]
    flat = {"model.fc.weight": None}
    flat |= {f"optim.param_groups.0.{key}": x for key, x in group.items()}
    flat["optim.param_groups.0.params"] = group["param_names"]
    for name, state in zip(group["param_names"], saved["state"].values(), strict=True):
        flat |= {f"optim.state.{name}.{key}": x for key, x in state.items()}
    assert_is_carried(flat, optimizer)


def test_steps_keep_their_size_when_a_change_of_betas_is_meant(torch):
    """Under a constant gradient, each of Adam's steps is the learning rate."""
    model, optimizer = trained(torch, weight_decay=0.0)
    weight, tx = model["fc"].weight, aj.adam(0.01, b1=0.5)
    grads = {"fc": {name: jnp.array(p.grad) for name, p in model["fc"].named_parameters()}}
    state = aj.from_torch(tx, optimizer.state_dict(), PARAMS, check_hyperparams=False)
    params, state = aj.step(tx, grads, state, PARAMS)
    np.testing.assert_allclose(params["fc"]["weight"], -0.01, rtol=1e-4)

    optimizer.load_state_dict(aj.to_torch(tx, state, params, optimizer, check_hyperparams=False))
    before = weight.detach().clone()
    optimizer.step()
    np.testing.assert_allclose(weight.detach() - before, -0.01, rtol=1e-4)


def moved_to_torch(torch, p, grad, **options):
    params = {"weight": jnp.zeros(p.shape)}
    params, state = aj.step(TX, {"weight": grad}, TX.init(params), params)
    optimizer = torch.optim.AdamW([("weight", p)], lr=0.01, **options)
    optimizer.load_state_dict(aj.to_torch(TX, state, params, optimizer))
    return optimizer, state


def test_a_fused_step_finds_the_moments_of_a_channels_last_convolution_in_order(torch):
    first, second = np.random.default_rng(0).standard_normal((2, 4, 3, 2, 2), np.float32)
    layout = {"memory_format": torch.channels_last}
    p = torch.zeros(first.shape).to(**layout).requires_grad_()
    optimizer, state = moved_to_torch(torch, p, first, fused=True)
    p.grad = torch.tensor(second).to(**layout)
    optimizer.step()
    expected, _ = aj.step(TX, {"weight": second}, state, {"weight": jnp.zeros(p.shape)})
    np.testing.assert_allclose(p.detach(), expected["weight"], atol=1e-7)


def test_float16_parameters_are_refused_only_if_the_moments_would_be_lost(torch):
    p = torch.zeros(4, dtype=torch.float16, requires_grad=True)
    for gradient in (1e-3, 1e4):
        with pytest.raises(ValueError, match=r"exp_avg_sq.*'weight' would be lost.*float16"):
            moved_to_torch(torch, p, jnp.full(4, gradient))
    optimizer, _ = moved_to_torch(torch, p, jnp.array([0.0, 1.0, 1.0, 1.0]))
    np.testing.assert_allclose(optimizer.state[p]["exp_avg_sq"], [0, 1e-3, 1e-3, 1e-3], rtol=1e-3)


def test_a_forgotten_transpose_of_a_square_matrix_is_noticed(torch):
    model = torch.nn.Sequential(*(torch.nn.Linear(3, n, bias=False) for n in (3, 2)))
    optimizer = torch.optim.AdamW(model.named_parameters())
    model(torch.arange(3.0)).sum().backward()
    optimizer.step()
    saved, names = optimizer.state_dict(), ["0/kernel", "1/kernel"]
    params = [{"kernel": jnp.zeros((3, 3))}, {"kernel": jnp.zeros((3, 2))}]
    with pytest.raises(ValueError, match="'0/kernel' is square"):
        aj.from_torch(TX, saved, params, names, transpose=["1/kernel"])
    state = aj.from_torch(TX, saved, params, names, transpose={names[0]: (0, 1), names[1]: (1, 0)})
    assert_same_bits(jax.device_get(state.mu[0]["kernel"]), saved["state"][0]["exp_avg"].numpy())


def test_a_half_filled_window_is_not_left_behind(torch):
    _, optimizer = trained(torch)
    tx = aj.accumulate(TX, 2)
    _, state = aj.step(tx, PARAMS, tx.init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match="1 micro-batches into a step"):
        aj.to_torch(tx, state, PARAMS, optimizer)
