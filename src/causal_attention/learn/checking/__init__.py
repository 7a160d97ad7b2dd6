"""Verdicts: on a solution that can be run, and on an answer that can only be read."""
