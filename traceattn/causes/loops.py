"""Turns a `for` loop of in-place arithmetic into the `torch._foreach_*` calls that compute exactly the same.

No loss shows whether an average of weights is right, so whatever is not plainly equivalent is refused.
"""

import ast
from typing import NamedTuple

from traceattn.causes.patches import UnpatchableError
from traceattn.causes.source_files import Statement

_OPERATORS: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_METHODS = ("add_", "sub_", "mul_", "div_", "lerp_", "copy_", "zero_", "addcmul_", "addcdiv_")
_SCALAR_KEYWORDS = ("alpha", "value")
_SAME_IN_EVERY_TURN = (ast.Name, ast.Attribute, ast.Constant, ast.BinOp, ast.UnaryOp)
_DISTINCT_TENSORS = ("parameters", "named_parameters")


class Batched(NamedTuple):
    lines: list[str]
    may_alias: bool  # the loop may meet one tensor twice


def batched(loop: Statement) -> Batched:
    """Raises UnpatchableError for any other kind of loop."""
    node = loop.node
    assert isinstance(node, ast.For)
    name = "turns"
    while name in loop.file.text:
        name += "_"
    writer = _Writer(loop, node, name)
    if node.orelse or writer.is_read_elsewhere():
        raise writer.refusal
    lines = [f"{name} = list({ast.unparse(node.iter)})"]
    for statement in node.body:
        lines += writer.statement(statement)
    # Equal lines would be taken for one change.
    if len(set(lines)) < len(lines):
        raise writer.refusal
    return Batched(lines, not _yields_distinct_tensors(node.iter))


def _yields_distinct_tensors(node: ast.expr) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "zip":
        return all(map(_yields_distinct_tensors, node.args))
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _DISTINCT_TENSORS


def _names(node: ast.AST) -> set[str]:
    return {one.id for one in ast.walk(node) if isinstance(one, ast.Name)}


class _Writer:
    def __init__(self, loop: Statement, node: ast.For, list_name: str) -> None:
        self.refusal = UnpatchableError(f"the loop at {loop.source} is no plain arithmetic, so batch it by hand")
        self._loop, self._variables = loop, _names(node.target)
        self._clause = f"for {loop.file.code(node.target)} in {list_name}"

    def is_read_elsewhere(self) -> bool:
        """Whether other code reads a variable that only this loop sets."""
        inside = set(ast.walk(self._loop.node))
        others = [one for one in ast.walk(self._loop.function) if isinstance(one, ast.Name) and one not in inside]
        read, written = ({one.id for one in others if isinstance(one.ctx, kind)} for kind in (ast.Load, ast.Store))
        return bool(self._variables & (read - written))

    def statement(self, node: ast.stmt) -> list[str]:
        if isinstance(node, ast.AugAssign) and type(node.op) in _OPERATORS and self._is_tensor(node.target):
            arguments = f"{self._each(node.target)}, {self._value(node.value)}"
            return [f"torch._foreach_{_OPERATORS[type(node.op)]}_({arguments})"]
        if isinstance(node, ast.Expr):
            return self._chain(node.value)[1]
        raise self.refusal

    def _chain(self, node: ast.expr) -> tuple[str, list[str]]:
        """Of `a.mul_(x).add_(y)`: the list of all `a`, and a line for each method."""
        if self._is_tensor(node):
            return self._each(node), []
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _METHODS):
            raise self.refusal
        if not all(one.arg in _SCALAR_KEYWORDS and self._is_constant(one.value) for one in node.keywords):
            raise self.refusal
        tensors, lines = self._chain(node.func.value)
        arguments = [tensors, *map(self._value, node.args), *map(ast.unparse, node.keywords)]
        return tensors, [*lines, f"torch._foreach_{node.func.attr}({', '.join(arguments)})"]

    def _value(self, node: ast.expr) -> str:
        """A list of tensors, or one number."""
        if self._is_constant(node):
            return ast.unparse(node)
        if self._is_tensor(node):
            return self._each(node)
        if not isinstance(node, ast.BinOp) or type(node.op) not in _OPERATORS:
            raise self.refusal
        left, right = node.left, node.right
        if self._is_constant(left):
            if not isinstance(node.op, ast.Add | ast.Mult):
                raise self.refusal
            left, right = right, left
        return f"torch._foreach_{_OPERATORS[type(node.op)]}({self._value(left)}, {self._value(right)})"

    def _each(self, node: ast.expr) -> str:
        return f"[{ast.unparse(node)} {self._clause}]"

    def _is_constant(self, node: ast.expr) -> bool:
        parts = (one for one in ast.walk(node) if isinstance(one, ast.expr))
        return all(isinstance(one, _SAME_IN_EVERY_TURN) for one in parts) and not _names(node) & self._variables

    def _is_tensor(self, node: ast.expr) -> bool:
        """A variable of the loop, its gradient, or a view of either without autograd."""
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            return node.func.attr == "detach" and self._is_tensor(node.func.value)
        if isinstance(node, ast.Attribute):
            return node.attr in ("data", "grad") and self._is_tensor(node.value)
        return isinstance(node, ast.Name) and node.id in self._variables
