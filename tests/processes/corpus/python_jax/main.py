"""JAX trains a small network, and compiles again when the batch grows."""

import jax, jax.numpy as jnp, numpy as np


def loss(weights, x):
    return jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1] - jnp.sin(x[:, :1])) ** 2)


@jax.jit
def update(weights, x):
    value, gradients = jax.value_and_grad(loss)(weights, x)
    return [w - 0.02 * g for w, g in zip(weights, gradients)], value


rng = np.random.default_rng(0)
weights = [jnp.asarray(rng.normal(size=shape) / 4, jnp.float32) for shape in [(8, 32), (32, 1)]]
for epoch in range(40):
    for _ in range(600):
        weights, value = update(weights, rng.normal(size=(32 if epoch < 20 else 64, 8)).astype("float32"))
    print(epoch, float(value), flush=True)
np.save("weights.npy", weights[0])
