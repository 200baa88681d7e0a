"""The user's Python files, and the nodes in them that the recorder's places stand for."""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path

from traceattn.causes.patches import Position, UnpatchableError
from traceattn.trace.formats.recording import Place


class SourceFile:
    def __init__(self, path: str) -> None:
        self.path, self.name = os.path.realpath(path), Path(path).name
        try:
            self.content = Path(self.path).read_bytes()
            self.text = decode_source(self.content)
            self.tree = ast.parse(self.text)
        except (OSError, SyntaxError, ValueError) as error:
            raise UnpatchableError(f"{self.name} cannot be read as Python ({error})") from error
        self.lines = self.text.split("\n")

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: parent for parent in ast.walk(self.tree) for child in ast.iter_child_nodes(parent)}

    def position(self, line: int, utf8_column: int) -> Position:
        return line, len(self.lines[line - 1].encode()[:utf8_column].decode())

    def code(self, node: ast.AST) -> str:
        return ast.get_source_segment(self.text, node) or ast.unparse(node)

    def calls(self) -> Iterator["CallNode"]:
        return (CallNode(self, node) for node in ast.walk(self.tree) if isinstance(node, ast.Call))

    def statements(self) -> Iterator["Statement"]:
        return (Statement(self, node) for node in ast.walk(self.tree) if isinstance(node, ast.stmt))

    def statement_at(self, line: int) -> "Statement":
        """The innermost one that holds the line."""
        around = [one for one in self.statements() if one.node.lineno <= line <= (one.node.end_lineno or 0)]
        if not around:
            raise UnpatchableError(f"{self.name} has changed since the script ran")
        return max(around, key=lambda one: (one.node.lineno, len(list(one.ancestors()))))

    def call_at(self, place: Place, name: str = "") -> "CallNode":
        """Before Python 3.11 a place has only its line, and then the callee's `name` must settle it."""
        found = [one for one in self.calls() if (one.node.end_lineno, one.node.end_col_offset) == place.end]
        if not found:
            statement = self.statement_at(place.line)
            # Semicolons put several statements on one line.
            found = [one for one in self.calls() if one.statement.node.lineno == statement.node.lineno]
            found = [one for one in found if one.name == name] or [one for one in found if one.is_outermost] or found
        if len(found) != 1:
            raise UnpatchableError(f"the call at {self.name}:{place.line} could not be told from others")
        return found[0]

    def binds(self, name: str) -> bool:
        """Whether an import at the top of the file gives this name."""
        imports = [node for node in self.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        return any((alias.asname or alias.name.partition(".")[0]) == name for node in imports for alias in node.names)

    def last_import(self) -> "Statement":
        """Of the first run of imports that holds torch, so that what the file sets up before that stays first."""
        imports = [node for node in self.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        if not imports:
            raise UnpatchableError(f"{self.name} has no import at its top, after which a line could go")
        last = next((node for node in imports if "torch" in self.code(node)), imports[-1])
        for node in self.tree.body[self.tree.body.index(last) + 1 :]:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                break
            last = node
        return Statement(self, last)


@dataclass(frozen=True)
class Statement:
    file: SourceFile
    node: ast.stmt

    @property
    def start(self) -> Position:
        return self.file.position(self.node.lineno, self.node.col_offset)

    @property
    def source(self) -> str:
        return f"{self.file.name}:{self.node.lineno}"

    @property
    def target(self) -> str | None:
        """The one name or attribute that it assigns to."""
        node = self.node
        targets = (
            node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
        )
        return self.file.code(targets[0]) if targets and isinstance(targets[0], ast.Name | ast.Attribute) else None

    @property
    def block(self) -> list[ast.stmt]:
        """The statements that it stands among."""
        parent = self.file.parents[self.node]
        blocks = (getattr(parent, field, []) for field in ("body", "orelse", "finalbody"))
        return next(block for block in blocks if self.node in block)

    def ancestors(self) -> Iterator["Statement"]:
        """Itself and those around it, from the inside out."""
        node: ast.AST | None = self.node
        while node is not None:
            if isinstance(node, ast.stmt):
                yield Statement(self.file, node)
            node = self.file.parents.get(node)

    def within_function(self) -> list["Statement"]:
        """Itself and those around it, up to its function."""
        inside = []
        for one in self.ancestors():
            if isinstance(one.node, ast.FunctionDef | ast.AsyncFunctionDef):
                break
            inside.append(one)
        return inside

    @property
    def function(self) -> ast.AST:
        """Or else the module."""
        functions = (
            one.node for one in self.ancestors() if isinstance(one.node, ast.FunctionDef | ast.AsyncFunctionDef)
        )
        return next(functions, self.file.tree)


@dataclass(frozen=True)
class CallNode:
    file: SourceFile
    node: ast.Call

    @property
    def end(self) -> Position:
        return self.file.position(self.node.end_lineno or 0, self.node.end_col_offset or 0)

    @property
    def name(self) -> str:
        """The last part of what is called, such as `AdamW`."""
        callee = self.node.func
        return callee.attr if isinstance(callee, ast.Attribute) else callee.id if isinstance(callee, ast.Name) else ""

    @property
    def parent(self) -> ast.AST:
        return self.file.parents[self.node]

    @property
    def statement(self) -> Statement:
        node: ast.AST = self.node
        while not isinstance(node, ast.stmt):
            node = self.file.parents[node]
        return Statement(self.file, node)

    @property
    def receiver(self) -> ast.AST:
        """What takes the result, after any methods that are called on it, as in `Net().to(device)`."""
        node: ast.AST = self.node
        parents = self.file.parents
        while isinstance(parents[node], ast.Attribute) and isinstance(parents[parents[node]], ast.Call):
            node = parents[parents[node]]
        return parents[parents[node]] if isinstance(parents[node], ast.IfExp) else parents[node]

    @property
    def is_outermost(self) -> bool:
        return isinstance(self.parent, ast.stmt | ast.withitem)

    def argument(self, name: str, position: int | None = None) -> ast.expr | None:
        if position is not None and position < len(self.node.args):
            return self.node.args[position]
        return next((keyword.value for keyword in self.node.keywords if keyword.arg == name), None)
