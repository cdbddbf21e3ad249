"""TorchRL environments for the recipes and tutorials."""
