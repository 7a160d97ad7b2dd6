"""The two functions that transformers calls: one per forward pass, one per layer."""
