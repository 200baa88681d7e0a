"""Applies changes to the text of a Python file, and keeps its formatting and comments."""

from collections.abc import Sequence
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from traceattn.causes.patches import (
    DropContext,
    FileChange,
    Insert,
    Position,
    ReplaceCall,
    ReplaceStatement,
    SetArgument,
    UnpatchableError,
    Wrap,
)

_TIGHT_EQUALS = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


def rewrite(name: str, content: bytes, changes: Sequence[FileChange]) -> bytes:
    """Raises UnpatchableError unless every change finds its place, and the result is Python."""
    try:
        module = cst.parse_module(content)
        rewriter = _Rewriter(module, list(dict.fromkeys(changes)))
        patched = MetadataWrapper(module).visit(rewriter).bytes
        compile(patched, name, "exec", dont_inherit=True)
    except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, UnicodeError) as error:
        raise UnpatchableError(f"{name} could not be rewritten ({type(error).__name__})") from error
    if rewriter.pending:
        raise UnpatchableError(f"a statement of {name} shares its line with another, so make the edit by hand")
    return patched


class _Rewriter(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, module: cst.Module, changes: list[FileChange]) -> None:
        self.pending = changes
        self._config = module.config_for_parsing

    def _take(self, kind: type, field: str, position: Position) -> list[Any]:
        taken = [one for one in self.pending if isinstance(one, kind) and getattr(one, field) == position]
        self.pending = [one for one in self.pending if one not in taken]
        return taken

    def _start(self, node: cst.CSTNode) -> Position:
        start = self.get_metadata(PositionProvider, node).start
        return start.line, start.column

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.BaseExpression:
        end = self.get_metadata(PositionProvider, original_node).end
        for change in self._take(SetArgument, "call_end", (end.line, end.column)):
            updated_node = updated_node.with_changes(args=_with_argument(updated_node, change))
        for change in self._take(ReplaceCall, "call_end", (end.line, end.column)):
            return cst.parse_expression(change.code, self._config).with_changes(
                lpar=updated_node.lpar, rpar=updated_node.rpar
            )
        return updated_node

    def leave_IndentedBlock(
        self, original_node: cst.IndentedBlock, updated_node: cst.IndentedBlock
    ) -> cst.IndentedBlock:
        return updated_node.with_changes(body=self._block(original_node.body, updated_node.body))

    def leave_Module(self, original_node: cst.Module, updated_node: cst.Module) -> cst.Module:
        return updated_node.with_changes(body=self._block(original_node.body, updated_node.body))

    def _block(self, originals: Sequence[Any], updated: Sequence[Any]) -> list[Any]:
        starts = [self._start(statement) for statement in originals]
        groups = [self._statements(start, statement) for start, statement in zip(starts, updated, strict=True)]
        # The narrower of two that begin at one statement goes inside.
        wraps = [wrap for start in reversed(starts) for wrap in sorted(self._take(Wrap, "first", start), key=_last)]
        for wrap in wraps:
            first, stop = starts.index(wrap.first), starts.index(wrap.last) + 1
            inside = [statement for group in groups[first:stop] for statement in group]
            groups[first:stop] = [[self._under_context(wrap.context, inside)], *[[]] * (stop - first - 1)]
        return _without_markers([statement for group in groups for statement in group])

    def _statements(self, start: Position, statement: Any) -> list[Any]:
        """What stands in the place of one statement."""
        own = [statement]
        for drop in self._take(DropContext, "start", start):
            own = _without_context(statement, drop.item)
        shares_line = isinstance(statement, cst.SimpleStatementLine) and len(statement.body) > 1
        for change in [] if shares_line else self._take(ReplaceStatement, "start", start):
            if change.code is None:
                own = [_Deleted(statement.leading_lines)]
            else:
                own = [self._parsed(change.code).with_changes(leading_lines=statement.leading_lines)]
        inserts = self._take(Insert, "start", start)
        # An import goes before the lines that need it.
        inserts.sort(key=lambda one: not one.code.startswith(("import ", "from ")))
        before = [self._parsed(one.code) for one in inserts if one.before]
        return [*before, *own, *(self._parsed(one.code) for one in inserts if not one.before)]

    def _parsed(self, code: str) -> Any:
        return cst.parse_statement(code + self._config.default_newline, self._config)  # type: ignore[operator]

    def _under_context(self, context: str, statements: list[Any]) -> cst.With:
        first, *rest = _without_markers(statements)
        return cst.With(
            [cst.WithItem(cst.parse_expression(context, self._config))],
            cst.IndentedBlock([first.with_changes(leading_lines=()), *rest]),
            leading_lines=first.leading_lines,
        )


def _last(wrap: Wrap) -> Position:
    return wrap.last


class _Deleted:
    """Marks where a statement was, until the empty lines above it have gone to the next."""

    def __init__(self, leading_lines: Sequence[cst.EmptyLine]) -> None:
        self.leading_lines = leading_lines


def _without_markers(statements: list[Any]) -> list[Any]:
    """The comments above a deleted statement stay, since they may be about more than that one."""
    kept: list[Any] = []
    above: Sequence[cst.EmptyLine] = ()
    for statement in statements:
        has_comments = any(line.comment for line in above)
        leading_lines = [*above, *statement.leading_lines] if has_comments else statement.leading_lines or above
        if isinstance(statement, _Deleted):
            above = leading_lines
        else:
            kept.append(statement.with_changes(leading_lines=leading_lines))
            above = ()
    return kept


def _without_context(statement: cst.With, item: int) -> list[Any]:
    if items := [one for at, one in enumerate(statement.items) if at != item]:
        return [statement.with_changes(items=[*items[:-1], items[-1].with_changes(comma=statement.items[-1].comma)])]
    if isinstance(statement.body, cst.SimpleStatementSuite):
        return [cst.SimpleStatementLine(statement.body.body, leading_lines=statement.leading_lines)]
    first: Any = statement.body.body[0]
    return [
        first.with_changes(leading_lines=[*statement.leading_lines, *first.leading_lines]),
        *statement.body.body[1:],
    ]


def _with_argument(call: cst.Call, change: SetArgument) -> list[cst.Arg]:
    arguments = list(call.args)
    value = None if change.code is None else cst.parse_expression(change.code)
    at = next((at for at, one in enumerate(arguments) if one.keyword and one.keyword.value == change.name), None)
    if change.position is not None and all(
        not one.keyword and not one.star for one in arguments[: change.position + 1]
    ):
        at = change.position if change.position < len(arguments) else at
    if at is not None:
        follow_by_position = not arguments[at].keyword and any(not one.keyword for one in arguments[at + 1 :])
        if value is not None or follow_by_position:
            arguments[at] = arguments[at].with_changes(value=value or cst.Name("None"))
            return arguments
        gone = arguments.pop(at)
        if arguments and at == len(arguments):
            arguments[-1] = arguments[-1].with_changes(comma=gone.comma, whitespace_after_arg=gone.whitespace_after_arg)
        return arguments
    if value is None:
        return arguments
    unpacked = [at for at, one in enumerate(arguments) if one.star == "**"]
    if unpacked:  # That dict may hold the name too, and then a keyword beside it would be an error.
        merged = [
            cst.StarredDictElement(arguments[unpacked[-1]].value),
            cst.DictElement(cst.SimpleString(f'"{change.name}"'), value),
        ]
        arguments[unpacked[-1]] = arguments[unpacked[-1]].with_changes(value=cst.Dict(merged))
        return arguments
    return _appended(call, cst.Arg(value, cst.Name(change.name), _TIGHT_EQUALS))


def _appended(call: cst.Call, new: cst.Arg) -> list[cst.Arg]:
    """In a call with one argument to a line, it gets a line of its own."""
    if not call.args:
        return [new]
    *earlier, last = call.args
    between: Any = earlier[-1].comma.whitespace_after if earlier and isinstance(earlier[-1].comma, cst.Comma) else None
    between = call.whitespace_before_args if between is None else between
    closing: Any = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else last.whitespace_after_arg
    if isinstance(between, cst.ParenthesizedWhitespace):
        # A comment at the end of the last argument's line stays there.
        has_line_end = isinstance(closing, cst.ParenthesizedWhitespace)
        between = between.with_changes(
            first_line=closing.first_line if has_line_end else cst.TrailingWhitespace(), empty_lines=()
        )
        closing = closing.with_changes(first_line=cst.TrailingWhitespace()) if has_line_end else closing
    else:
        between = cst.SimpleWhitespace(" ")
    if isinstance(last.comma, cst.Comma):
        new = new.with_changes(comma=cst.Comma(whitespace_after=closing))
    else:
        new = new.with_changes(whitespace_after_arg=closing)
    last = last.with_changes(comma=cst.Comma(whitespace_after=between), whitespace_after_arg=cst.SimpleWhitespace(""))
    return [*earlier, last, new]
