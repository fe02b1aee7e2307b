"""What each variable of a module may stand for, by Python's rules of scope."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

Position = tuple[int, int]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = {*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef}
_BINDERS = {
    *(ast.Assign, ast.AnnAssign, ast.NamedExpr, ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal),
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler, ast.MatchAs),
}
_KINDS = [kind for kind in vars(ast).values() if isinstance(kind, type) and issubclass(kind, ast.AST)]
_FIELDS = {kind: [name for name in reversed(kind._fields) if name not in ("ctx", "op", "ops")] for kind in _KINDS}


class Binding(NamedTuple):
    value: str | ast.expr | None
    """The dotted name that was imported, the expression that was assigned, or None for anything else."""
    scope: "Scope"
    """The scope in which the binding is written."""
    after: Position
    certain: bool
    """Whether it is under no condition, and so ends the variable's earlier meanings."""


class Scope:
    def __init__(self, node: ast.AST, parent: "Scope | None" = None) -> None:
        self.node, self.parent = node, parent
        self.module: Scope = parent.module if parent else self
        self.bindings: dict[str, list[Binding]] = defaultdict(list)
        self.declared: dict[str, Scope] = {}
        """The owner of each variable that is `global` or `nonlocal`."""
        self.everywhere: list[tuple[str, str | ast.expr]] = parent.everywhere if parent else []
        """The variables that any scope of the module imports or assigns, each with its value."""
        self.stars: list[str] = []
        """The modules that it imports everything from."""
        self.statements = set(body) if isinstance(body := getattr(node, "body", None), list) else set()

    def bind(self, name: str, value: str | ast.expr | None, by: ast.AST) -> None:
        if value is not None:
            self.everywhere.append((name, value))
        owner = self.declared.get(name, self)
        ends = (getattr(by, "end_lineno", 0), getattr(by, "end_col_offset", 0))
        owner.bindings[name].append(Binding(value, self, ends, owner is self and by in self.statements))

    def _reaching(self, name: str, at: Position | None) -> list[Binding]:
        """The bindings that may hold at a position in this scope, or else once it has run."""
        own = [each for each in self.bindings[name] if each.scope is self and (at is None or each.after <= at)]
        since = max((each.after for each in own if each.certain), default=(0, 0))
        others = [each for each in self.bindings[name] if each.scope is not self]
        return [each for each in own if each.after >= since] + others

    def look_up(self, variable: ast.Name) -> list[Binding] | None:
        """The bindings that a variable may have, or None if nothing in the file binds it."""
        name, scope = variable.id, self.declared.get(variable.id, self)
        while True:
            is_class = isinstance(scope.node, ast.ClassDef)
            if name in scope.bindings and (scope is self or not is_class):
                found = scope._reaching(name, (variable.lineno, variable.col_offset) if scope is self else None)
                if not is_class or any(each.certain or each.value for each in found):
                    return found
            if scope.parent is None:
                return None
            scope = scope.parent


def imported(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[ast.alias, str]]:
    """Each name that a statement imports, with its full name. That of a relative import starts with a dot."""
    prefix = f"{'.' * node.level}{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
    return ((alias, (prefix + alias.name).removesuffix(".*")) for alias in node.names)


def _assign(target: ast.expr, value: ast.expr | None, by: ast.AST, scope: Scope) -> None:
    if isinstance(target, ast.Name):
        scope.bind(target.id, value, by)
    elif isinstance(target, ast.Tuple | ast.List):
        values = value.elts if isinstance(value, ast.Tuple | ast.List) else []
        for index, inner in enumerate(target.elts):
            _assign(inner, values[index] if len(values) == len(target.elts) else None, by, scope)


def _record(node: ast.AST, scope: Scope) -> None:
    match node:
        case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
            scope.bind(name, None, node)
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            scope.bind(name, None, node)
        case ast.Assign(targets, value):
            for target in targets:
                _assign(target, value, node, scope)
        case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
            _assign(target, value, node, scope)
        case ast.Global(names) | ast.Nonlocal(names) if scope.parent:
            scope.declared |= dict.fromkeys(names, scope.module if isinstance(node, ast.Global) else scope.parent)
        case ast.Import() | ast.ImportFrom():
            for alias, full in imported(node):
                if alias.name == "*":
                    scope.stars.append(full)
                elif alias.asname or isinstance(node, ast.ImportFrom):
                    scope.bind(alias.asname or alias.name, full, node)
                else:
                    scope.bind(top := full.partition(".")[0], top, node)


def _enter(node: Any, scope: Scope) -> list[tuple[ast.AST, Scope]]:
    """The children of a node that opens a scope. Some, such as decorators and defaults, are outside it."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, _COMPREHENSIONS):
        inner, first = Scope(node, scope), node.generators[0]
        parts = [first.target, *first.ifs, *(child for child in children if child is not first)]
        return [(first.iter, scope), *((part, inner) for part in parts)]
    inner = Scope(node, scope)
    if isinstance(node, _FUNCTIONS):
        for parameter in ast.iter_child_nodes(node.args):
            if isinstance(parameter, ast.arg):
                inner.bind(parameter.arg, None, parameter)
    return [(child, inner if child in inner.statements or child is node.body else scope) for child in children]


def walk(tree: ast.Module, kinds: set[type]) -> list[tuple[Any, Scope]]:
    """The nodes of these kinds, each with its scope. Most of a scan's time is spent here, so it calls little."""
    found = []
    waiting: list[tuple[Any, Scope]] = [(tree, Scope(tree))]
    while waiting:
        node, scope = item = waiting.pop()
        kind = type(node)
        if kind in kinds:
            found.append(item)
        if kind is ast.Name:
            if type(node.ctx) is ast.Store:
                scope.bind(node.id, None, node)
            continue
        if kind in _BINDERS:
            _record(node, scope)
        if kind in _SCOPES:
            waiting += reversed(_enter(node, scope))
            continue
        for field in _FIELDS.get(kind, ()):
            value = getattr(node, field)
            if type(value) is list:
                for child in reversed(value):
                    waiting.append((child, scope))
            elif type(value) in _FIELDS:
                waiting.append((value, scope))
    return found
