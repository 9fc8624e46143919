"""Each way to call the optimizer, with Optax doing the same job."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training import train_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import adamw_jax as aj
import adamw_jax.linen
import adamw_jax.nnx
from benchmarks import peers, whole_run
from benchmarks.peers import fused, in_jax, optax_tx, our_tx, stock
from benchmarks.timing import Contender, looped

Heat = dict[str, Contender]
"""Contenders that race together. The one named "optax" is the others' baseline."""


def _copy(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)


def _jitted(tx: Any, way: Callable[[Any], peers.Update], grads: Any) -> Contender:
    return in_jax(tx.init, way(tx), grads)


def plain(grads: Any, clip: bool) -> Heat:
    parts = [aj.clip_by_global_norm(1.0)] * clip
    parts += [aj.scale_by_adam(), aj.add_decayed_weights(), aj.scale_by_lr(peers.LR)]
    tx, params = our_tx(clip), _copy(grads)
    heat = {
        "optax": _jitted(optax_tx(clip), stock, grads),
        "step": _jitted(our_tx(clip), fused, grads),
        "update + apply_updates": _jitted(our_tx(clip), stock, grads),
        "aj.chain, step": _jitted(aj.chain(*parts), fused, grads),
        "optax.chain": _jitted(optax.chain(*parts), stock, grads),
        "step outside jit": looped(
            lambda g, c: aj.step(tx, g, c[1], c[0], donate=True), grads, (params, tx.init(params))
        ),
    }
    swapped = jax.jit(lambda g, state, p: aj.step(tx, g, state, p), donate_argnums=(1, 2))
    heat["step, jitted as it is"] = looped(
        lambda g, c: swapped(g, c[1], c[0]), grads, (_copy(grads), tx.init(grads))
    )
    protocol = jax.jit(lambda g, state, p: stock(tx)(g, (p, state)), donate_argnums=(1, 2))
    heat["update, from (state, params)"] = looped(
        lambda g, c: protocol(g, c[1], c[0]), grads, (_copy(grads), tx.init(grads))
    )
    if peers.installed("torch"):
        shapes = {name: g.shape for name, g in grads.items()}
        heat["(PyTorch fused)"] = peers.in_torch(shapes, "float32", clip)
    return heat


def linen(grads: Any, clip: bool) -> Heat:
    def contender(cls: Any, tx: Any) -> Contender:
        state = cls.create(apply_fn=None, params=_copy(grads), tx=tx).replace(step=jnp.int32(0))
        return looped(
            jax.jit(lambda g, s: s.apply_gradients(grads=g), donate_argnums=1), grads, state
        )

    return {
        "optax": contender(train_state.TrainState, optax_tx(clip)),
        "Flax's TrainState": contender(train_state.TrainState, our_tx(clip)),
        "our TrainState": contender(adamw_jax.linen.TrainState, our_tx(clip)),
    }


def nnx_optimizer(grads: Any, clip: bool) -> Heat:
    def contender(cls: Any, tx: Any) -> Contender:
        model = nnx.Dict({name: nnx.Param(x) for name, x in _copy(grads).items()})
        boxed = nnx.state(nnx.Dict({name: nnx.Param(x) for name, x in grads.items()}))
        graph, state = nnx.split((model, cls(model, tx, wrt=nnx.Param)))

        def update(g: Any, state: Any) -> Any:  # Flax's fastest way: split once, and jax.jit.
            model, optimizer = nnx.merge(graph, state)
            optimizer.update(model, g)
            return nnx.state((model, optimizer))

        return looped(jax.jit(update, donate_argnums=1), boxed, state)

    return {
        "optax": contender(nnx.Optimizer, optax_tx(clip)),
        "Flax's nnx.Optimizer": contender(nnx.Optimizer, our_tx(clip)),
        "our nnx.Optimizer": contender(adamw_jax.nnx.Optimizer, our_tx(clip)),
    }


def groups(grads: Any, clip: bool) -> Heat:
    labels = {name: i % 4 for i, name in enumerate(grads)}
    ours = [aj.Group(lambda path, _, k=k: labels[path] == k, lr_scale=0.8**k) for k in range(4)]
    theirs = optax.partition({k: optax_tx(False, peers.LR * 0.8**k) for k in range(4)}, labels)
    return {
        "optax": _jitted(
            optax.chain(*[optax.clip_by_global_norm(1.0)] * clip, theirs), stock, grads
        ),
        "4 groups": _jitted(our_tx(clip, groups=ours), fused, grads),
    }


def layer_rates(grads: Any, clip: bool) -> Heat:
    """A rate for each index of the leading axis that most leaves share."""
    length = statistics.mode(len(g) for g in grads.values() if g.ndim > 1)
    rates = np.linspace(0.5, 1, length, dtype=np.float32)

    def has_layers(_: Any, leaf: Any) -> bool:
        return leaf.ndim > 1 and len(leaf) == length

    def scale(update: Any, _: Any) -> Any:
        return (
            update * rates.reshape(-1, *[1] * (update.ndim - 1))
            if has_layers(_, update)
            else update
        )

    theirs = optax.chain(optax_tx(clip), optax.stateless_with_tree_map(scale))
    ours = our_tx(clip, groups=[aj.Group(has_layers, lr_scale=rates)])
    return {"optax": _jitted(theirs, stock, grads), "array lr_scale": _jitted(ours, fused, grads)}


def multi_steps(grads: Any, clip: bool) -> Heat:
    return {
        "optax": _jitted(optax.MultiSteps(optax_tx(clip), 2), stock, grads),
        "MultiSteps": _jitted(optax.MultiSteps(our_tx(clip), 2), fused, grads),
    }


def injected(grads: Any, clip: bool) -> Heat:
    return {
        "optax": _jitted(optax.inject_hyperparams(optax_tx)(clip), stock, grads),
        "inject_hyperparams": _jitted(
            optax.inject_hyperparams(aj.adamw)(peers.LR, clip_norm=1.0 if clip else None),
            fused,
            grads,
        ),
    }


def undonated(grads: Any, clip: bool) -> Heat:
    def contender(tx: Any, way: Any) -> Contender:
        return looped(jax.jit(way(tx)), grads, (grads, tx.init(grads)))

    return {
        "optax": contender(optax_tx(clip), stock),
        "step, not donated": contender(our_tx(clip), fused),
        "update, not donated": contender(our_tx(clip), stock),
    }


def eager(grads: Any, clip: bool) -> Heat:
    txs = {"optax": optax_tx(clip), "update outside jit": our_tx(clip)}
    return {name: looped(stock(tx), grads, (grads, tx.init(grads))) for name, tx in txs.items()}


def init(grads: Any, clip: bool) -> Heat:
    txs = {"optax": optax_tx(clip), "init": our_tx(clip)}
    return {name: Contender(functools.partial(tx.init, grads)) for name, tx in txs.items()}


def pmapped(grads: Any, clip: bool) -> Heat:
    stacked = jax.pmap(lambda _: grads)(jnp.arange(jax.device_count()))

    def contender(tx: Any, way: Any) -> Contender:
        carry = _copy(stacked), jax.pmap(tx.init)(stacked)
        return looped(jax.pmap(way(tx), donate_argnums=1), stacked, carry)

    return {"optax": contender(optax_tx(clip), stock), "pmap": contender(our_tx(clip), fused)}


def sharded(grads: Any, clip: bool) -> Heat:
    mesh = Mesh(np.array(jax.devices()), "data")
    specs = {k: PartitionSpec(None if len(g) % mesh.size else "data") for k, g in grads.items()}
    grads = jax.device_put(grads, {k: NamedSharding(mesh, spec) for k, spec in specs.items()})

    def contender(tx: Any, way: Any) -> Contender:
        found = in_jax(functools.partial(aj.init_sharded, tx), way(tx), grads)
        # XLA's CPU collectives can deadlock, for any optimizer, when many steps are in flight.
        advance = found.advance
        found.advance = lambda: jax.block_until_ready(advance())
        return found

    return {
        "optax": contender(optax_tx(clip), stock),
        "sharded jit": contender(our_tx(clip), fused),
    }


ONE_DEVICE = {
    f.__name__: f
    for f in (
        *(plain, linen, nnx_optimizer, groups, layer_rates, multi_steps, injected, undonated),
        *(eager, init, whole_run.accumulating, whole_run.guarded, whole_run.clipped_per_leaf),
    )
}
SEVERAL_DEVICES = {f.__name__: f for f in (pmapped, sharded)}
