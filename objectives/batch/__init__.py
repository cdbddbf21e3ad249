"""Where things are in a batch, and which of them count."""
