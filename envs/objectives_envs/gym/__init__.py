"""Gymnasium environments as one TorchRL batch. The PettingZoo batch shares the handling of spaces."""
