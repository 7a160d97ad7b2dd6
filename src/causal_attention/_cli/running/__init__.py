"""Runs a learner's file in child processes, for `--test`."""
