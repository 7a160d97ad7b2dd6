"""What a Python file imports and defines, found without running it."""

import ast
import os
import warnings

_SLOW_LIBRARIES = ("numpy", "scipy", "torch", "jax")
_MOST_BYTES = 2**20  # a larger file is run all the same, only without a head start


def slow_imports(path: str) -> list[str]:
    """The large libraries that the file imports, itself or through its neighbours."""
    folder = os.path.dirname(os.path.realpath(path))
    files, found = [path], []
    for file in files:
        for node in ast.walk(_parsed(file)):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and node.module:
                names = [node.module]
            for name in names:
                neighbour = os.path.join(folder, *name.split(".")) + ".py"
                if os.path.isfile(neighbour):
                    files += [neighbour] * (neighbour not in files)
                elif name.partition(".")[0] in _SLOW_LIBRARIES:
                    found.append(name)
    return found


def functions(path: str) -> list[str]:
    """Those that could take q, k and v come first."""
    defined = [node for node in _parsed(path).body if isinstance(node, ast.FunctionDef)]
    return [node.name for node in sorted(defined, key=lambda node: len(node.args.args) < 3)]


def _parsed(path: str) -> ast.Module:
    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            return ast.parse(file.read(_MOST_BYTES))
    except (OSError, SyntaxError, ValueError, RecursionError):  # running it will say so better
        return ast.Module([], [])
