"""AdamW for JAX, as composable Optax transforms that run as one pass over memory."""

from adamw_jax._recipes.convert import convert_state, from_optax, to_optax
from adamw_jax._recipes.metrics import metrics
from adamw_jax._recipes.moments import get_moments
from adamw_jax._recipes.optimizers import adam, adam_l2, adamw, sgd
from adamw_jax._recipes.schedule import warmup_cosine
from adamw_jax._recipes.sharding import init_sharded, state_shardings
from adamw_jax._recipes.summary import summary
from adamw_jax._recipes.torch_state import from_torch, to_torch
from adamw_jax._transforms.factories import (
    add_decayed_weights,
    chain,
    clip_by_global_norm,
    scale_by_adam,
    scale_by_lr,
)
from adamw_jax._transforms.groups import Group
from adamw_jax._transforms.selectors import Selector, embeddings, matrices, select
from adamw_jax._transforms.step import step

__all__ = [
    "Group",
    "Selector",
    "adam",
    "adam_l2",
    "adamw",
    "add_decayed_weights",
    "chain",
    "clip_by_global_norm",
    "convert_state",
    "embeddings",
    "from_optax",
    "from_torch",
    "get_moments",
    "init_sharded",
    "matrices",
    "metrics",
    "scale_by_adam",
    "scale_by_lr",
    "select",
    "sgd",
    "state_shardings",
    "step",
    "summary",
    "to_optax",
    "to_torch",
    "warmup_cosine",
]
