"""The transforms of a real run, and the same jobs as a user of Optax writes them."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import adamw_jax as aj
from benchmarks import peers
from benchmarks.peers import fused, in_jax, optax_tx, our_tx, stock
from benchmarks.timing import Contender

WINDOW, DECAY = 128, 0.999


def accumulating(grads: Any, clip: bool) -> dict[str, Contender]:
    """A time is that of a whole window of 8."""

    def window(tx: Any, way: Any) -> Contender:
        found = in_jax(tx.init, way(tx), grads)
        once = found.advance
        found.advance = lambda: [once() for _ in range(8)][-1]
        return found

    return {
        "optax": window(optax.MultiSteps(optax_tx(clip), 8), stock),
        "accumulate": window(aj.accumulate(our_tx(clip), 8), fused),
    }


def guarded(grads: Any, clip: bool) -> dict[str, Contender]:
    """Clipping, skipping spikes, averaging the weights and logging each leaf's norms."""
    inner = optax_tx(clip)

    def norms(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.sqrt(jnp.sum(x * x)), tree)

    def init(params: Any) -> Any:
        history = jnp.zeros(WINDOW), jnp.int32(0)
        return inner.init(params), jax.tree.map(jnp.copy, params), history, norms([params] * 3)

    def update(grads: Any, carry: Any) -> Any:
        params, (state, average, (recent, seen), _) = carry
        norm, filled = optax.tree.norm(grads), jnp.arange(WINDOW) < seen
        limit = recent.mean(where=filled) + 6 * recent.std(where=filled)
        skip = ~jnp.isfinite(norm) | ((seen >= WINDOW // 2) & (norm > limit))
        updates, new_state = inner.update(grads, state, params)
        new = optax.apply_updates(params, updates)
        after = new, new_state, optax.incremental_update(new, average, 1 - DECAY)
        new, state, average = optax.tree.where(skip, (params, state, average), after)
        history = recent.at[seen % WINDOW].set(norm), seen + 1
        return new, (state, average, history, norms([grads, updates, new]))

    tx = aj.chain(aj.skip_spikes(WINDOW), our_tx(clip), aj.average_weights(DECAY), aj.track_norms())
    return {
        "optax": in_jax(init, update, grads),
        "spikes, average, norms": in_jax(tx.init, fused(tx), grads),
    }


def clipped_per_leaf(grads: Any, clip: bool) -> dict[str, Contender]:
    def update(grads: Any, averages: Any, params: Any = None) -> Any:
        norms = jax.tree.map(lambda g: jnp.sqrt(jnp.sum(g * g)), grads)
        factors = jax.tree.map(lambda n, a: jnp.minimum(1, 1.04 * a / n), norms, averages)
        averages = jax.tree.map(lambda a, n, f: 0.99 * a + 0.01 * f * n, averages, norms, factors)
        return jax.tree.map(jnp.multiply, grads, factors), averages

    adagc = optax.GradientTransformation(lambda p: jax.tree.map(lambda _: jnp.ones(()), p), update)
    theirs, ours = optax.chain(adagc, optax_tx(False)), aj.chain(aj.clip_per_leaf(), our_tx(False))
    return {
        "optax": in_jax(theirs.init, stock(theirs), grads),
        "clip_per_leaf": in_jax(ours.init, fused(ours), grads),
    }


def microbatched(loss: Any, tx: Any, count: int) -> peers.Update:
    """What training stacks write: a `scan` that sums the gradients, and then Optax's step."""

    def update(batch: Any, carry: Any) -> Any:
        def add(total: Any, part: Any) -> Any:
            return optax.tree.add_scale(total, 1 / count, jax.grad(loss)(carry[0], part)), None

        parts = batch.reshape(count, -1, *batch.shape[1:])
        return stock(tx)(jax.lax.scan(add, optax.tree.zeros_like(carry[0]), parts)[0], carry)

    return update
