"""Finds where a module's source refers to the vendor's names. What uncann has is not asked here."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from uncann.ascend import missing, triton
from uncann.ascend.support import scopes
from uncann.ascend.support.scopes import Scope

NAMESPACES = tuple(f"torch.ops.{name}" for name in ("npu", "atb", "_C_ascend", "cann_ops_transformer"))
ROOTS = (*missing.PACKAGES, *NAMESPACES, triton.CANN)

_LAST_WORDS = "|".join(root.rpartition(".")[2] for root in ROOTS)
_MENTION = re.compile(rf"\b(?:{_LAST_WORDS})\b".encode())
_CONDITIONS = (ast.If, ast.IfExp, ast.BoolOp)
_IMPORTS = (ast.Import, ast.ImportFrom)
_TAKEN_AS_IMPORTED = ("torch", "torch_npu", "getattr", "hasattr", "__import__")


class Meaning(NamedTuple):
    """A dotted name that an expression may stand for."""

    name: str
    assigned: int = 0
    """How many of its parts came through an assignment, which is their site."""
    guessed: int = 0
    """How many of its parts stand for a variable that only a star import can have bound."""


class Site(NamedTuple):
    meaning: Meaning
    line: int
    is_probe: bool
    guards: list[str]
    """The names that the conditions around it have probed for."""
    call: ast.Call | None

    def survives(self, name: str, *, exists: bool = False) -> bool:
        """Whether the program gets past this site though uncann lacks the name. One that `exists` passes a guard."""
        return (self.is_probe and name == canonical(self.meaning.name)) or (name in self.guards and not exists)


def root_of(name: str) -> str | None:
    return next((root for root in ROOTS if is_within(name, root)), None)


def is_within(name: str, owner: str) -> bool:
    return f"{name}.".startswith(f"{owner}.")


def canonical(name: str) -> str:
    """The one form that is used here for each of the vendor's names."""
    if is_within(name, "torch_npu.npu"):
        return name.replace("torch_npu.npu", "torch.npu", 1)
    return name.replace("torch.ops.npu.", "torch_npu.", 1)


def may_have_sites(text: bytes) -> bool:
    return bool(_MENTION.search(text))


@functools.lru_cache(4096)
def _may_matter(name: str) -> bool:
    """Whether a name is one of the vendor's, or leads to one."""
    ways = (*ROOTS, *_TAKEN_AS_IMPORTED, "importlib.import_module")
    return bool(root_of(name)) or any(is_within(way, name) for way in ways)


def _choices(value: ast.expr) -> tuple[ast.expr, ...]:
    return (value.body, value.orelse) if isinstance(value, ast.IfExp) else (value,)


def _first_variable(node: ast.AST) -> str | None:
    node = node.func if isinstance(node, ast.Call) else node
    while isinstance(node, ast.Attribute):
        node = node.value.func if isinstance(node.value, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _variables_that_may_matter(module: Scope) -> set[str] | None:
    """The variables that may lead to a vendor's name, in any scope, so that most expressions need no look-up.

    After a vendor's star import, any may.
    """
    if any(map(_may_matter, module.stars)):
        return None
    waiting, assigned_from = [*_TAKEN_AS_IMPORTED], defaultdict(list)
    for name, value in module.everywhere:
        if isinstance(value, str):
            waiting += [name] if _may_matter(value) else []
            continue
        for choice in _choices(value):
            assigned_from[_first_variable(choice)].append(name)
    for name in waiting:
        waiting += assigned_from.pop(name, [])
    return set(waiting)


class _Reader:
    def __init__(self, module: Scope) -> None:
        self._variables = _variables_that_may_matter(module)
        self._known: dict[ast.AST, list[Meaning]] = {}
        self._spent: set[ast.AST] = set()
        """The expressions that are only the start of a longer name."""

    def meanings(self, node: ast.AST, scope: Scope) -> list[Meaning]:
        if self._variables is not None and _first_variable(node) not in self._variables:
            return []
        if node not in self._known:
            self._known[node] = []  # for a variable that is defined by way of itself
            found = dict.fromkeys(self._meanings(node, scope))
            self._known[node] = [each for each in found if _may_matter(each.name)]
        return self._known[node]

    def _meanings(self, node: ast.AST, scope: Scope) -> Iterator[Meaning]:
        match node:
            case ast.Name():
                yield from self._of_variable(node, scope)
            case ast.Attribute(owner, name, ast.Load()):
                yield from self._of_member(owner, name, scope)
            case ast.Call(_, [owner, ast.Constant(str(name)), *_]) if self._calls(node, scope, "getattr", "hasattr"):
                yield from self._of_member(owner, name, scope)
            case ast.Call(_, [ast.Constant(str(name)), *_]) if self._calls(node, scope, "importlib.import_module"):
                yield Meaning(name)
            case ast.Call(_, [ast.Constant(str(name))], []) if self._calls(node, scope, "__import__"):
                yield Meaning(name.partition(".")[0])

    def _calls(self, node: ast.AST, scope: Scope, *functions: str) -> bool:
        return isinstance(node, ast.Call) and any(each.name in functions for each in self.meanings(node.func, scope))

    def _of_member(self, owner: ast.expr, name: str, scope: Scope) -> list[Meaning]:
        found = self.meanings(owner, scope) if name.isidentifier() else []
        if found and not self._is_probe(owner, scope):
            self._spent.add(owner)
        return [each._replace(name=f"{each.name}.{name}") for each in found]

    def _of_variable(self, node: ast.Name, scope: Scope) -> Iterator[Meaning]:
        if not isinstance(node.ctx, ast.Load):
            return
        bindings = scope.look_up(node)
        if bindings is None and node.id in _TAKEN_AS_IMPORTED:
            yield Meaning(node.id)
        elif bindings is None and not node.id.startswith("_"):
            yield from (Meaning(f"{star}.{node.id}", guessed=star.count(".") + 2) for star in scope.module.stars)
        for value, written_in, *_ in bindings or ():
            if isinstance(value, str):
                yield Meaning(value)
            elif value is not None and not self._calls(value, written_in, "hasattr"):
                for choice in _choices(value):
                    for each in self.meanings(choice, written_in):
                        yield each._replace(assigned=each.name.count(".") + 1)

    def _is_probe(self, node: ast.AST, scope: Scope) -> bool:
        has_default = isinstance(node, ast.Call) and len(node.args) == 3
        return self._calls(node, scope, "hasattr") or (has_default and self._calls(node, scope, "getattr"))

    def _proved_by(self, test: ast.expr, scope: Scope) -> list[str]:
        """The names that exist if this condition holds."""
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
            return [name for value in test.values for name in self._proved_by(value, scope)]
        return [canonical(each.name) for each in self.meanings(test, scope)] if self._is_probe(test, scope) else []

    def _guards(self, node: ast.AST, scope: Scope) -> Iterator[tuple[ast.AST, list[str]]]:
        """The children that run only if some names exist, with those names."""
        if isinstance(node, ast.If | ast.IfExp):
            test, branch = node.test, node.body
            if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
                test, branch = test.operand, node.orelse
            names = self._proved_by(test, scope)
            yield from ((child, names) for child in (branch if isinstance(branch, list) else [branch]))
        elif isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
            names = []
            for value in node.values:
                yield value, names
                names = names + self._proved_by(value, scope)

    def sites(self, nodes: list[tuple[ast.AST, Scope]]) -> Iterator[Site]:
        calls: dict[ast.AST, ast.Call] = {node.func: node for node, _ in nodes if isinstance(node, ast.Call)}
        proved: dict[ast.AST, list[str]] = {}
        for node, scope in nodes:  # a node comes before its parts, so it has marked those that it spends or guards
            if isinstance(node, _CONDITIONS):
                for child, names in self._guards(node, scope):
                    proved |= {part: proved.get(part, []) + names for part in ast.walk(child)} if names else {}
                continue
            if isinstance(node, _IMPORTS):
                found = [(Meaning(name), alias.lineno) for alias, name in scopes.imported(node)]
            elif isinstance(node, ast.expr) and node not in self._spent:
                found = [(each, node.lineno) for each in self.meanings(node, scope)]
            else:
                continue
            for meaning, line in found:
                if root_of(meaning.name):
                    yield Site(meaning, line, self._is_probe(node, scope), proved.get(node, []), calls.get(node))


def find(tree: ast.Module) -> list[Site]:
    nodes = scopes.walk(tree, {ast.Name, ast.Attribute, ast.Call, *_IMPORTS, *_CONDITIONS})
    return list(_Reader(nodes[0][1].module).sites(nodes)) if nodes else []
