"""The maths on plain tensors. It imports only torch."""
