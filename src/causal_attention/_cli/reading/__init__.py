"""Turns files and pipes into Q, K and V, or into an answer to check."""
