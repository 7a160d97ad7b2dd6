"""Translations of other libraries' calls into a `Problem` on PyTorch tensors."""
