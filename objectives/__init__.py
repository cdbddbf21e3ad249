"""TensorDict-native policy-gradient objectives for TorchRL."""
