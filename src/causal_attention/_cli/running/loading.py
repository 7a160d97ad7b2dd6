"""Loads a learner's file or notebook, as far as the solution in it needs."""

import __future__

import ast
import functools
import linecache
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...learn.checking.report import Outcome
from ..paths import NOTEBOOK, suffix
from .source import CodeCell, Definition, cells, import_folders, package_of

# Runs a call within the time limit, or within that for imports.
Runner = Callable[[Callable[[], Any], bool], tuple[Any, Outcome]]

_IN_PLACE = re.compile(r"append|extend|insert|update|add|setdefault|fill|[a-z]\w*[a-z]_")


class LoadError(Exception):
    def __init__(self, outcome: Outcome, statement: ast.stmt | None = None) -> None:
        self.outcome, self.statement = outcome, statement


def load(path: str, expression: str, run: Runner) -> dict[str, Any]:
    """The file's names.

    Lessons also train, plot and read data. So of a notebook only what `expression` needs is run,
    and the same goes for the rest of a file once a statement that it does not need has failed.
    """
    is_notebook = suffix(path) == NOTEBOOK
    wanted = _used(ast.parse(expression, mode="eval"))
    program = [
        (cell, node) for cell in cells(path) for node in _parsed(cell, is_notebook, wanted, run)
    ]
    needed = _needed([node for _, node in program], wanted)
    is_defined = any(wanted & _bound(node) for _, node in program)
    names, is_sparing = vars(_new_module(path)), is_notebook
    for cell, node in program:
        if is_sparing and node not in needed and not _prepares_imports(node):
            continue
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        _, outcome = run(functools.partial(_execute, node, cell.name, names), is_import)
        if outcome.problem and (node in needed or not (is_defined or is_notebook)):
            raise LoadError(outcome, node)
        is_sparing |= bool(outcome.problem)
    return names


def _execute(node: ast.stmt, file: str, names: dict[str, Any]) -> None:
    """Annotations stay text, so a library that only they name need not be installed."""
    flags = __future__.annotations.compiler_flag
    exec(compile(ast.Module([node], []), file, "exec", flags), names)


def _parsed(cell: CodeCell, is_notebook: bool, wanted: set[str], run: Runner) -> list[ast.stmt]:
    body, outcome = run(cell.parse, False)
    if not is_notebook and outcome.problem:
        raise LoadError(outcome)
    if isinstance(cell.text, str):
        linecache.cache[cell.name] = (0, None, cell.text.splitlines(keepends=True), cell.name)
        if outcome.problem and wanted & set(re.findall(r"(?:def|class) +(\w+)", cell.text)):
            raise LoadError(outcome)
    return body or []


def _new_module(path: str) -> types.ModuleType:
    package = package_of(path)[1]
    name = ".".join(filter(None, [package, Path(path).stem]))
    module = types.ModuleType(name if name not in sys.modules else "solution")
    module.__file__, module.__package__ = path, package
    sys.modules[module.__name__] = module  # dataclasses look for it there
    own, *others = import_folders(path)
    sys.argv, sys.path = [path], [own, *sys.path, *others]
    return module


def _needed(program: list[ast.stmt], wanted: set[str]) -> set[ast.stmt]:
    """The last statement to bind each name that is used, and those that change it afterwards."""
    needed: set[ast.stmt] = set()
    pending = [(name, len(program)) for name in wanted]
    for name, end in pending:
        for index in reversed(range(end)):
            node = program[index]
            binds, used = name in _bound(node), _used(node)
            if (binds or name in _changed(node)) and node not in needed:
                needed.add(node)
                pending += [(x, index) for x in used]
                # A function looks its names up when it is called, after the last statement.
                pending += [(x, len(program)) for x in used if isinstance(node, Definition)]
            if binds and not isinstance(node, ast.Import):  # `import a.b` adds to `import a`
                break
    return needed


def _bound(node: ast.AST) -> set[str]:
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return {name}
        case ast.alias(name, other):
            return {other or name.partition(".")[0]}
        case ast.Name(name, ast.Store()):
            return {name}
        case ast.comprehension() | ast.If(test=ast.Compare(left=ast.Name("__name__"))):
            return set()
    return set().union(*map(_bound, ast.iter_child_nodes(node)))


def _changed(node: ast.AST) -> set[str]:
    """As by `Head.forward = ...` or `MASK.append(...)`."""
    match node:
        case ast.FunctionDef() | ast.ClassDef() | ast.If(ast.Compare(ast.Name("__name__"))):
            return set()
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return _owner(node)
        case ast.Call(ast.Name("setattr") | ast.Attribute(attr="fill_diagonal"), [changed, *_]):
            return _owner(changed)
        case ast.Expr(ast.Call(ast.Attribute(changed, method))) if _IN_PLACE.fullmatch(method):
            # `torch.nn.utils.clip_grad_norm_(...)` does not change `torch`.
            return set() if isinstance(changed, ast.Attribute) else _owner(changed)
    return set().union(*map(_changed, ast.iter_child_nodes(node)))


def _owner(node: ast.AST) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _used(node: ast.AST) -> set[str]:
    """The names that it needs from outside."""
    annotation = getattr(node, "annotation", getattr(node, "returns", None))
    parts = [x for x in ast.iter_child_nodes(node) if x is not annotation]
    used: set[str] = set().union(*map(_used, parts))
    match node:
        case ast.Name(name, ast.Load()):
            return {name}
        case ast.AugAssign(target):
            return used | _bound(target)
        case ast.FunctionDef(args=arguments) | ast.Lambda(arguments):
            own = {x.arg for x in ast.walk(arguments) if isinstance(x, ast.arg)}
            return used.difference(own, *map(_bound, parts)) | _used(arguments)
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            loops = node.generators
            return used.difference(*(_bound(x.target) for x in loops)) | _used(loops[0].iter)
        case ast.For(target, values):
            return used - _bound(target) | _used(values)
        case ast.With(items):
            return used.difference(*map(_bound, items)).union(*map(_used, items))
        case ast.ExceptHandler(name=str(name)):
            return used - {name}
    return used


def _prepares_imports(node: ast.stmt) -> bool:
    """Such statements may be needed without binding a name that is known."""
    if isinstance(node, ast.ImportFrom):
        return node.names[0].name == "*"
    is_import = isinstance(node, ast.Import) and bool(_bound(node) & {"sys", "os"})
    return is_import or (isinstance(node, ast.Expr) and ast.unparse(node).startswith("sys.path."))
