"""Train with JAX.

A width for the lists and `drop_last` hold the shapes fixed, so `jit` compiles once.
"""

from typing import Any

import clicks
import jax
import jax.numpy as jnp

from gpuloader.jax import Loader

LEARNING_RATE = 10


def loss_of(tables: Any, features: Any, label: jax.Array) -> jax.Array:
    """Return the logistic loss. `tables` has a row of weights for users, and one for items."""
    logits = tables[0, features["user"]] + tables[1, features["items"]].mean(axis=1)
    return jnp.mean(jax.nn.softplus(logits) - label * logits)


@jax.jit
def step(tables: Any, features: Any, label: jax.Array) -> tuple[Any, jax.Array]:
    """Take one step of gradient descent, and return the new weights and the loss."""
    loss, gradient = jax.value_and_grad(loss_of)(tables, features, label)
    return tables - LEARNING_RATE * gradient, loss


loader = Loader(clicks.dataset(), 128, shuffle=True, lists={"items": 4}, drop_last=True)
tables = jnp.zeros((2, clicks.IDS))
for _ in range(3):
    for features, label in loader:
        tables, loss = step(tables, features, label)
    print(f"loss {loss:.3f}")
