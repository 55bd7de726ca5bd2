"""The host's side of training, for any model: reading batches, and the loop."""
