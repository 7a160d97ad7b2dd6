"""What a Python file or a notebook imports and defines, found without running it."""

import ast
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...learn.calling.forms import layer_role
from ...learn.calling.signature import takes_matrices
from ..messages import CommandError
from ..paths import NOTEBOOK, suffix

_SLOW_LIBRARIES = ("numpy", "scipy", "torch", "jax")
_MOST_BYTES = 2**20  # a larger file is run all the same, only without a head start
_MAGIC = re.compile(r"^([ \t]*)(?:[%!](?![= ])|! *pip|pip install|\?).*", re.MULTILINE)
_NOT_PYTHON = re.compile(r"\s*%%(?!(?:time|capture|prun)\b)")  # a cell such as `%%writefile`
_ATTENDS = re.compile(r"(?i)softmax|^exp2?$|^e$|attention")
_NAMED_SO = re.compile(r"(?i)att(en|n)|head$|mha|sdpa")
_READERS = {"input", "stdin", "fileinput"}

Definition = ast.FunctionDef | ast.ClassDef


class CodeCell(NamedTuple):
    """A file is one cell."""

    name: str
    text: str | bytes

    def parse(self) -> list[ast.stmt]:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(self.text, self.name).body


def cells(path: str) -> list[CodeCell]:
    """A notebook's code, less the lines that only IPython understands."""
    data = Path(path).read_bytes()
    if suffix(path) != NOTEBOOK:
        return [CodeCell(path, data)]
    try:
        code = [x for x in json.loads(data)["cells"] if x["cell_type"] == "code"]
        texts = ["".join(cell["source"]) for cell in code]
        texts = ["" if _NOT_PYTHON.match(x) else _MAGIC.sub(r"\1pass", x) for x in texts]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise CommandError("is not a notebook; expected the JSON that Jupyter saves") from None
    return [CodeCell(f"{path}, cell {number}", text) for number, text in enumerate(texts, 1)]


def statements(path: str) -> list[ast.stmt]:
    """What cannot be parsed is left out: running it will say so better."""
    found = []
    for cell in cells(path) if suffix(path) == NOTEBOOK or _is_small(path) else ():
        try:
            found += cell.parse()
        except (SyntaxError, ValueError, RecursionError):
            continue
    return found


def _is_small(path: str) -> bool:
    return os.access(path, os.R_OK) and os.path.getsize(path) <= _MOST_BYTES


def package_of(path: str) -> tuple[Path, str]:
    """The folder that holds the file's outermost package, and the name of its own package."""
    folder = root = Path(path).resolve().parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    if root == folder and folder.is_relative_to(Path.cwd().resolve()):
        root = Path.cwd().resolve()  # a package needs no __init__.py
    return root, ".".join(folder.relative_to(root).parts)


def import_folders(path: str) -> list[str]:
    """Where the file's own imports are looked for."""
    folder = Path(path).resolve().parent
    return list(dict.fromkeys(map(str, [folder, package_of(path)[0], Path.cwd()])))


def _with_neighbours(path: str) -> Iterator[tuple[ast.AST, list[str]]]:
    """Each node of the file and of the learner's files that it imports, with any other imports."""
    folders, files = import_folders(path), [path]
    for file in files:
        for node in ast.walk(ast.Module(statements(file), [])):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and node.module:
                names = [node.module]
            others = []
            for name in names:
                places = (os.path.join(x, *name.split(".")) + ".py" for x in folders)
                if neighbour := next(filter(os.path.isfile, places), None):
                    files += [neighbour] * (neighbour not in files)
                else:
                    others.append(name)
            yield node, others


def slow_imports(path: str) -> list[str]:
    """The large libraries that the file imports, itself or through its neighbours."""
    names = (name for _, others in _with_neighbours(path) for name in others)
    return [name for name in names if name.partition(".")[0] in _SLOW_LIBRARIES]


def reads_input(path: str) -> bool:
    def reads(node: ast.AST) -> bool:
        match node:
            case ast.Call(func=ast.Name("input")) | ast.Constant("/dev/stdin"):
                return True
            case ast.Call(func=function, args=[ast.Constant(0), *_]):
                return bool({"open", "read", "fdopen", "FileIO"} & _words(function))
        return isinstance(node, ast.Attribute | ast.alias) and bool(_READERS & _words(node))

    return any(reads(node) for node, _ in _with_neighbours(path))


def _words(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    words = {x.id for x in nodes if isinstance(x, ast.Name)}
    words |= {x.name for x in nodes if isinstance(x, ast.alias)}
    return words | {x.attr for x in nodes if isinstance(x, ast.Attribute)}


def definitions(path: str) -> dict[str, Definition]:
    return {x.name: x for x in statements(path) if isinstance(x, Definition)}


def plausible(path: str) -> list[str]:
    """The functions and classes that could be attention."""
    defined = definitions(path)

    def attends(name: str) -> bool:
        """Whether it reaches a softmax, as a function that only projects does not."""
        reached = [name]
        for each in reached:
            reached += sorted((_words(defined[each]) & set(defined)) - set(reached))
        words = {word for each in reached for word in _words(defined[each])}
        return bool(_NAMED_SO.search(name) or any(map(_ATTENDS.search, words)))

    likely = [name for name, node in defined.items() if _has_the_form(node)]
    loose = [
        name
        for name, node in defined.items()
        if isinstance(node, ast.FunctionDef) and len(node.args.args) >= 3
    ]
    return list(filter(attends, likely)) or list(filter(attends, loose)) or likely


def _has_the_form(node: ast.stmt) -> bool:
    if isinstance(node, ast.FunctionDef):
        names = [x.arg for x in node.args.posonlyargs + node.args.args + node.args.kwonlyargs]
        return takes_matrices(names) or bool(_NAMED_SO.search(node.name) and len(names) >= 3)
    if not isinstance(node, ast.ClassDef):
        return False
    methods = [x for x in node.body if isinstance(x, ast.FunctionDef)]
    layers = set(map(layer_role, _words(node)))
    is_named_so = _NAMED_SO.search(node.name) and {"forward", "__call__"} & {
        x.name for x in methods
    }
    return bool(is_named_so) or layers >= set("qkv") or any(map(_has_the_form, methods))
