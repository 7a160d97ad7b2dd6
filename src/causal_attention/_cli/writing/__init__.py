"""Puts results, steps and pictures on standard output or into files."""
