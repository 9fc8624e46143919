"""AdamW for JAX, as composable Optax transforms that run as one pass over memory."""

from adamw_jax._recipes.metrics import metrics
from adamw_jax._recipes.optimizers import adam, adam_l2, adamw, sgd
from adamw_jax._recipes.schedule import warmup_cosine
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
