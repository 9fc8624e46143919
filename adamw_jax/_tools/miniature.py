"""Runs an optimizer on tiny leaves, to learn what Optax keeps only in its closures."""

import jax
import jax.numpy as jnp
import optax

from adamw_jax._dtypes import is_inexact, working_dtype
from adamw_jax._leaves.tree import PyTree, Tree
from adamw_jax._tools import nodes


class CannotRunError(ValueError):
    """The optimizer needs the real shapes, a mesh's axes, or arguments that we cannot make up."""


class Miniature:
    """`state` is `tx`'s state for the tiny parameters, with the scalars of the real one."""

    def __init__(self, tx: optax.GradientTransformation, state: PyTree, params: PyTree) -> None:
        tree = Tree(params)
        self._params = tree.build(
            jnp.zeros([min(size, 4) for size in shape], working_dtype(dtype))
            if is_inexact(dtype)
            else leaf
            for leaf, shape, dtype in zip(tree.leaves, tree.shapes, tree.dtypes, strict=True)
        )
        update = optax.with_extra_args_support(tx).update
        self._update = jax.jit(lambda *args: update(*args, value=jnp.ones(())))
        try:
            self.state = nodes.overlay(tx.init(self._params), state)
            self.step(self.state, 0.0)
        except Exception as error:  # Any at all: the optimizer is the user's code.
            raise CannotRunError(f"{type(error).__name__}: {error}") from error

    def step(self, state: PyTree, gradient: float) -> tuple[PyTree, PyTree]:
        """The updates and the next state, if each element has this gradient."""
        grads = jax.tree.map(lambda p: jnp.full_like(p, gradient), self._params)
        return self._update(grads, state, self._params)
