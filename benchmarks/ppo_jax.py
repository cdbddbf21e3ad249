"""PPO in the two JAX libraries: SBX, on Gymnasium's environments, and Rejax, on gymnax's."""

import jax
import numpy as np
import rejax
import sbx
from ppo_peers import Trainer, baselines_trainer, build_baselines

from objectives.recipes.ppo import PPOConfig


def sbx_trainer(config: PPOConfig, *, normalize: bool = False) -> Trainer:
    return baselines_trainer(build_baselines(sbx.PPO, config, normalize=normalize))


def rejax_trainer(config: PPOConfig, *, normalize: bool = False) -> Trainer:
    """The environment is compiled into the iteration. Its value loss is always clipped, and halved."""
    algorithm = rejax.PPO.create(
        env=config.env,
        agent_kwargs={"hidden_layer_sizes": config.hidden, "activation": config.activation},
        num_envs=config.num_envs,
        num_steps=config.frames_per_batch // config.num_envs,
        num_epochs=config.epochs,
        num_minibatches=config.frames_per_batch // config.minibatch_size,
        learning_rate=config.lr,
        max_grad_norm=config.max_grad_norm,
        gamma=config.gamma,
        gae_lambda=config.gae_lambda,
        clip_eps=config.clip,
        vf_coef=2 * config.value_coef,
        ent_coef=config.entropy_coef,
        normalize_observations=normalize,
        normalize_rewards=normalize,
    )
    state, key = algorithm.init_state(jax.random.PRNGKey(config.seed)), jax.random.PRNGKey(0)
    # With the types that an iteration returns, or the second one would compile again.
    shapes = jax.eval_shape(algorithm.train_iteration, state)
    state = jax.tree.map(lambda value, like: jax.numpy.asarray(value, like.dtype), state, shapes)
    train = jax.jit(algorithm.train_iteration)

    @jax.jit
    def sample(state: object, key: jax.Array, observations: jax.Array) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(key, len(observations) + 1)
        return keys[0], jax.vmap(algorithm.make_act(state))(observations, keys[1:])

    def iterate() -> None:
        nonlocal state
        state = jax.block_until_ready(train(state))

    def act(observations: np.ndarray) -> np.ndarray:
        nonlocal key
        key, actions = sample(state, key, observations)
        return np.asarray(actions)

    return Trainer(iterate, act)
