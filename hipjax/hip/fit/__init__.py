"""`fit`: the training loop applied to a HIP model."""
