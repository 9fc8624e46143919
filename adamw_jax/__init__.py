"""AdamW for JAX, as composable Optax transforms that run as one pass over memory."""

from adamw_jax._leaves.groups import Group
from adamw_jax._leaves.selectors import Selector, embeddings, matrices, select
from adamw_jax._optimizers import adam, adam_l2, adamw, sgd
from adamw_jax._schedules import warmup_cosine, warmup_stable_decay
from adamw_jax._tools.convert import convert_state, from_optax, to_optax
from adamw_jax._tools.metrics import metrics
from adamw_jax._tools.moments import get_moments
from adamw_jax._tools.sharding import init_sharded, state_shardings
from adamw_jax._tools.summary import summary
from adamw_jax._tools.torch_state import from_torch, to_torch
from adamw_jax._training.accumulate import accumulate
from adamw_jax._training.layered import layered
from adamw_jax._training.step import step
from adamw_jax._training.train_step import train_step
from adamw_jax._transforms.adam import scale_by_adam
from adamw_jax._transforms.average import average_weights, get_average
from adamw_jax._transforms.chain import chain
from adamw_jax._transforms.clip import clip_by_global_norm
from adamw_jax._transforms.clip_per_leaf import clip_per_leaf
from adamw_jax._transforms.decay import add_decayed_weights
from adamw_jax._transforms.lr import scale_by_lr
from adamw_jax._transforms.spikes import skip_spikes
from adamw_jax._transforms.track_norms import track_norms

__all__ = [
    "Group",
    "Selector",
    "accumulate",
    "adam",
    "adam_l2",
    "adamw",
    "add_decayed_weights",
    "average_weights",
    "chain",
    "clip_by_global_norm",
    "clip_per_leaf",
    "convert_state",
    "embeddings",
    "from_optax",
    "from_torch",
    "get_average",
    "get_moments",
    "init_sharded",
    "layered",
    "matrices",
    "metrics",
    "scale_by_adam",
    "scale_by_lr",
    "select",
    "sgd",
    "skip_spikes",
    "state_shardings",
    "step",
    "summary",
    "to_optax",
    "to_torch",
    "track_norms",
    "train_step",
    "warmup_cosine",
    "warmup_stable_decay",
]
