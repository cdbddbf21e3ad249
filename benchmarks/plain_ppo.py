"""The options for PPO as its peers run it: no adapted rate, GAE once, and no entropy bonus."""

PLAIN = {
    "entropy_coef": 0.0,
    "adaptive_lr": None,
    "recompute_advantages": False,
    "gae_lambda": 0.95,
    "init_std": 1.0,
}
