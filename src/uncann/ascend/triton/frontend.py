"""Triton's front end over our builder. Expressions are read by Triton's code. Calls and control flow are read here."""

import ast
import functools
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.compiler import code_generator as stock
from triton.compiler.errors import CompilationError
from triton.runtime.interpreter import InterpretedFunction

from uncann.ascend.triton import dialect
from uncann.ascend.triton.builder import KernelBuilder
from uncann.ascend.triton.cann import extension
from uncann.ascend.triton.program import Value

_reading = threading.RLock()
_context = functools.cache(ir.context)
_RETURNS_CONSTANTS = hasattr(stock.CodeGenerator, "decide_return_type")
"""Older versions of Triton make a tensor of a number that a function returns."""

os.register_at_fork(before=_reading.acquire, after_in_parent=_reading.release, after_in_child=_reading._at_fork_reinit)  # type: ignore[attr-defined]


class _NPUFunction(triton.JITFunction):
    @property
    def cache_key(self) -> str:
        """A function's key.

        Triton's own comes from the sources of all that it calls, which must be compiled functions too.
        """
        return f"{self.__name__}-{id(self)}"


def as_jit_function(function: Any, *, copy: bool = False) -> Any:
    """A function as Triton's front end knows it. Under TRITON_INTERPRET, `triton.jit` makes other objects."""
    if not (copy or isinstance(function, InterpretedFunction)):
        return function
    if "_for_npu" not in vars(function):
        names = ("do_not_specialize", "debug")
        options = getattr(function, "kwargs", None) or {name: getattr(function, name) for name in names}
        function._for_npu = _NPUFunction(function.fn, **options)
        function._for_npu.pre_run_hooks = function.pre_run_hooks
    return function._for_npu


def _handles(values: Iterable[Any]) -> list[Value]:
    return list(stock.flatten_values_to_ir(value for value in values if isinstance(value, tl.core.base_value)))


def _assigned(statements: Sequence[ast.stmt]) -> set[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _check_same_type(what: str, first: Any, second: Any) -> None:
    if (types := [getattr(value, "type", None) for value in (first, second)])[0] != types[1]:
        raise TypeError(f"{what} must keep one type, got {types[0]} and {types[1]}")


def _may_join(first: Any, second: Any) -> bool:
    """Whether two values may share a register. Two constants that differ cannot."""
    return first is second or bool(_handles([first, second])) or bool(first == second)


class FunctionReader(stock.CodeGenerator):
    """Reads one call of a function. Every call is inlined."""

    cur_node: Any
    dereference_name: Any

    def __init__(self, function: Any, semantic: dialect.Semantic) -> None:
        builder, code = semantic.builder, function.fn.__code__
        definition = next(i for i, line in enumerate(function.raw_src) if line.lstrip().startswith("def "))
        super().__init__(
            _context(),
            None,
            function.get_capture_scope(),
            function.__name__,
            function,
            options=builder.options,
            codegen_fns=builder.codegen_fns,
            module_map=builder.module_map,
            is_gluon=False,
            file_name=code.co_filename,
            begin_line=code.co_firstlineno + definition,
        )
        self.builder: KernelBuilder = builder
        self.semantic = semantic
        self._look_up, self.dereference_name = self.dereference_name, self._dereference
        self._loops = self._conditions = 0
        self._has_returned = self._may_leave = False
        self._result: Any = None

    def read(self, arguments: dict[str, Any]) -> Any:
        self.lscope = dict(arguments)
        with self.builder.block(inlined=True) as body:
            self.visit_compound_statement(self.jit_fn.parse().body[0].body)
        if self._may_leave:
            self.builder.call(body)
        else:
            self.builder.steps.extend(body)
        return self._result

    def visit(self, node: Any) -> Any:
        if node is None:
            return None
        outer = self.cur_node, self.builder.where
        if hasattr(node, "lineno"):
            self.cur_node, self.builder.where = node, f"{self.file_name}:{self.begin_line + node.lineno}"
        try:
            result = ast.NodeVisitor.visit(self, node)
        except CompilationError:
            raise
        except Exception as error:
            raise CompilationError(self.jit_fn.src, self.cur_node, repr(error)) from error
        self.cur_node, self.builder.where = outer
        return result

    def visit_compound_statement(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if not self._has_returned:
                self.visit(statement)

    def _dereference(self, name: str) -> Any:
        if name not in self.lscope and isinstance(self.gscope.get(name), InterpretedFunction):
            return as_jit_function(self.gscope[name])
        return self._look_up(name)

    def get_Attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, tl.tensor) and callable(getattr(tl.tensor, name, None)):
            function = getattr(tl, "cast" if name == "to" else name, None)
            if isinstance(function, InterpretedFunction) or id(function) in dialect.REPLACED:
                return stock.BoundJITMethod(owner, function)
        return super().get_Attribute(owner, name)

    def call_Function(self, node: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, stock.BoundJITMethod):
            function, args = function.__func__, [function.__self__, *args]
        return super().call_Function(node, as_jit_function(dialect.REPLACED.get(id(function), function)), args, kwargs)

    def call_JitFunction(self, function: Any, args: Any, kwargs: Any, caller_context: Any = None) -> Any:
        function = as_jit_function(function)
        bound = function.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return FunctionReader(function, self.semantic).read(
            {name: as_value(each) for name, each in bound.arguments.items()}
        )

    def _as_tensors(self, value: Any) -> Any:
        if isinstance(value, tl.tuple):
            return stock._apply_to_tuple_values(value, self._as_tensors)
        value = tl.core._unwrap_if_constexpr(value)
        return self.semantic.to_tensor(value) if isinstance(value, int | float) else value

    def _variable_like(self, value: Any) -> Any:
        handles = _handles([value])
        return value.type._unflatten_ir(self.builder.variables_like(handles), 0)[0] if handles else value

    def _assign(self, targets: Iterable[Any], values: Iterable[Any]) -> None:
        self.builder.assign(_handles(targets), _handles(values))

    def visit_Return(self, node: ast.Return) -> None:
        if self._loops:
            raise self._unsupported(node, "Triton allows no `return` inside a `while` or `for` loop")
        value = self.visit(node.value)
        if not (self._conditions or self._may_leave):
            self._result = value if _RETURNS_CONSTANTS else self._as_tensors(value)
        else:
            value = self._as_tensors(value)
            if not self._may_leave:
                self._result, self._may_leave = self._variable_like(value), True
            _check_same_type("what a function returns", self._result, value)
            self._assign([self._result], [value])
            self.builder.leave()
        self._has_returned = True

    def _branch(self, condition: Any, then: Sequence[ast.stmt], otherwise: Sequence[ast.stmt]) -> None:
        """Read an `if`. Afterwards, a new name lives on if each arm that does not return defines it."""
        before, blocks, arms = self.lscope, [], []
        self._conditions += 1
        for statements in (then, otherwise):
            self.lscope, self._has_returned = dict(before), False
            with self.builder.block() as steps:
                self.visit_compound_statement(statements)
            blocks.append(steps)
            arms += [] if self._has_returned else [(steps, self.lscope)]
        self._conditions -= 1
        self._has_returned = not arms
        if len(arms) == 2:
            (_, first), (_, second) = arms
            joined = [name for name in first if name in second and _may_join(first[name], second[name])]
            self.lscope = before | {name: first[name] for name in joined}
            changed = [name for name in joined if _handles([first[name]]) != _handles([second[name]])]
            for name in changed:
                _check_same_type(f"`{name}`, in both arms of a branch,", first[name], second[name])
                self.lscope[name] = self._variable_like(first[name])
            for steps, scope in arms:
                with self.builder.block(steps):
                    self._assign([self.lscope[name] for name in changed], [scope[name] for name in changed])
        elif arms:
            self.lscope = arms[0][1]
        self.builder.branches += not condition.handle.is_constant
        self.builder.branch(condition.handle, *blocks)

    def _condition(self, node: Any) -> Any:
        """A scalar of type int1, or a Python value if it is known now."""
        value = self.visit(node)
        value = getattr(value, "condition", value) if isinstance(value, tl.core.base_value | tl.condition) else value
        if not isinstance(value, tl.tensor):
            return tl.core._unwrap_if_constexpr(value)
        if value.type.is_block():
            if value.type.numel != 1:
                raise self._unsupported(node, f"a condition must be a scalar, got {value.type}")
            value = self.semantic.unsplat(value)
        return self.semantic.cast(value, tl.int1)

    def visit_If(self, node: ast.If) -> None:
        if isinstance(condition := self._condition(node.test), tl.tensor):
            self._branch(condition, node.body, node.orelse)
        else:
            self.visit_compound_statement(node.body if condition else node.orelse)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not isinstance(condition := self._condition(node.test), tl.tensor):
            return self.visit(node.body if condition else node.orelse)
        name = "the conditional expression"
        arms = (ast.Assign([ast.Name(name, ast.Store())], arm, lineno=node.lineno) for arm in (node.body, node.orelse))
        self._branch(condition, *([ast.copy_location(arm, node)] for arm in arms))
        return self.lscope.pop(name)

    def _carry(self, body: Sequence[ast.stmt]) -> None:
        """Gives each name that the loop assigns a register of its own."""
        for name in sorted(_assigned(body) & self.lscope.keys()):
            self._assign([variable := self._variable_like(self.lscope[name])], [self.lscope[name]])
            self.lscope[name] = variable

    def _body(self, statements: Sequence[ast.stmt], counter: dict[str, Any]) -> Any:
        before, self.lscope = self.lscope, self.lscope | counter
        self._loops += 1
        with self.builder.block() as steps:
            self.visit_compound_statement(statements)
            names = sorted(_assigned(statements) & before.keys() - counter.keys())
            names = [name for name in names if _handles([before[name], self.lscope[name]])]
            for name in names:
                _check_same_type(f"`{name}`, which the loop carries,", before[name], self.lscope[name])
            self._assign([before[name] for name in names], [self.lscope[name] for name in names])
        self._loops -= 1
        self.builder.branches += 1
        self.lscope = before
        return steps

    def visit_While(self, node: ast.While) -> None:
        if node.orelse:
            raise self._unsupported(node, "a loop must have no `else`")
        self._carry(node.body)
        with self.builder.block() as test:
            condition = self.semantic.to_tensor(self._condition(node.test))
        self.builder.repeat(test, condition.handle, self._body(node.body, {}))

    def visit_For(self, node: Any) -> None:
        kind, name = self.visit(node.iter.func), node.target.id
        if kind not in (range, tl.range, tl.static_range, extension.parallel) or node.orelse:
            raise self._unsupported(node, "a loop must be over range, tl.range or tl.static_range, and have no `else`")
        args, kwargs = [self.visit(each) for each in node.iter.args], dict(map(self.visit, node.iter.keywords))
        loop = (tl.range if kind is range else kind)(*args, **kwargs)
        bounds = [tl.core._unwrap_if_constexpr(each) for each in (loop.start, loop.end, loop.step)]
        if kind is tl.static_range:
            for index in range(*bounds):
                self.lscope[name] = tl.constexpr(index)
                self.visit_compound_statement(node.body)
            return
        tensors = [self.semantic.to_tensor(each) for each in bounds]
        if any(not each.dtype.is_int() or each.numel.value != 1 for each in tensors):
            raise TypeError(f"a loop's bounds must be integer scalars, got {', '.join(str(t.type) for t in tensors)}")
        dtype = functools.reduce(self.semantic.integer_promote_impl, [each.dtype for each in tensors])
        counter = self.builder.variable(dtype.to_ir(self.builder))
        handles = [self.semantic.cast(each, dtype).handle for each in tensors]
        self._carry(node.body)
        body = self._body(node.body, {name: tl.tensor(counter, dtype)})
        self.builder.count(counter, handles, body, down=isinstance(bounds[2], int) and bounds[2] < 0)


def as_value(argument: Any) -> Any:
    """An argument as the front end has it in a scope."""
    if isinstance(argument, tuple):
        values = list(map(as_value, argument))
        return tl.tuple(values, tl.tuple_type([each.type for each in values], getattr(argument, "_fields", None)))
    is_value = isinstance(argument, tl.core.base_value)
    return argument if is_value else tl.constexpr(as_jit_function(argument))


def read_kernel(function: Any, semantic: dialect.Semantic, arguments: dict[str, Any]) -> None:
    """Fills the semantic's builder with the kernel's steps."""
    with _reading, dialect.blocks_of_any_size(), np.errstate(all="ignore"):
        FunctionReader(function, semantic).read({name: as_value(each) for name, each in arguments.items()})
