"""The options for PPO as its peers run it: a fixed schedule, GAE once, and a first deviation of 1."""

PLAIN = {"adaptive_lr": None, "recompute_advantages": False, "gae_lambda": 0.95, "init_std": 1.0}
