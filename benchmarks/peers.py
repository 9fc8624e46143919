"""Each optimizer under test, doing the same job with its fastest settings."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adamw_jax as aj
from benchmarks import trees
from benchmarks.timing import Contender, looped, tree_bytes

LR, B1, B2, DECAY = 1e-4, 0.9, 0.95, 0.1
Update = Callable[[Any, Any], Any]


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def our_tx(clip: bool, learning_rate: Any = LR, **options: Any) -> optax.GradientTransformation:
    return aj.adamw(learning_rate, clip_norm=1.0 if clip else None, **options)


def optax_tx(clip: bool, learning_rate: Any = LR) -> optax.GradientTransformation:
    adamw = optax.adamw(learning_rate, B1, B2, weight_decay=DECAY, mask=aj.matrices.tree)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw) if clip else adamw


def fused(tx: optax.GradientTransformation) -> Update:
    return lambda grads, carry: aj.step(tx, grads, carry[1], carry[0])


def stock(tx: optax.GradientTransformation) -> Update:
    def update(grads: Any, carry: Any) -> Any:
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return update


def in_jax(init: Callable[[Any], Any], update: Update, grads: Any) -> Contender:
    """Jitted, with the weights and the state donated. The weights start as a copy of `grads`."""
    params = jax.tree.map(jnp.copy, grads)
    state = init(params)
    state_bytes = tree_bytes(state)
    contender = looped(jax.jit(update, donate_argnums=1), grads, (params, state))
    contender.state_bytes = state_bytes
    return contender


def flashoptim(grads: Any, clip: bool) -> Contender:
    import flashoptim_jax

    on_gpu = jax.default_backend() == "gpu"
    opt = flashoptim_jax.flash_adamw(LR, B1, B2, weight_decay=DECAY, fused=on_gpu)
    clipper = optax.clip_by_global_norm(1.0) if clip else optax.identity()

    def update(grads: Any, carry: Any) -> Any:
        return opt.step(carry[0], carry[1], clipper.update(grads, optax.EmptyState())[0])

    return in_jax(opt.init, update, grads)


def in_torch(shapes: trees.Shapes, dtype: str, clip: bool, *, eight_bit: bool = False) -> Contender:
    """PyTorch's fused AdamW, or bitsandbytes' AdamW8bit."""
    import torch

    on_gpu = jax.default_backend() == "gpu"
    params = []
    for name, shape in shapes.items():
        values = torch.from_numpy(trees.host_arrays({name: shape}, np.float32, 0)[name])
        p = values.to("cuda" if on_gpu else "cpu", getattr(torch, dtype), copy=True)
        params.append(torch.nn.Parameter(p))
        params[-1].grad = p.clone()
    decays = aj.matrices.tree(trees.abstract(shapes, dtype))
    groups = [
        {"params": [p for p, k in zip(params, shapes, strict=True) if decays[k] == flag]}
        | {"weight_decay": DECAY * flag}
        for flag in (True, False)
    ]
    if eight_bit:
        import bitsandbytes

        opt = bitsandbytes.optim.AdamW8bit(groups, LR, (B1, B2))
    else:
        opt = torch.optim.AdamW(groups, LR, (B1, B2), fused=True)

    def advance() -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        opt.step()

    advance()
    tensors = [x for state in opt.state.values() for x in state.values() if torch.is_tensor(x)]
    return Contender(
        advance,
        wait=lambda _: on_gpu and torch.cuda.synchronize(),
        state_bytes=sum(x.nbytes for x in tensors),
    )


def stream(size: int) -> Contender:
    """`x += y` in place on float32: 12 bytes an element, and next to no arithmetic."""
    add = jax.jit(lambda y, x: x + y, donate_argnums=1)
    return looped(add, jnp.ones(size, jnp.float32), jnp.ones(size, jnp.float32))
