"""What a cause knows of the user's script, and the edits that several causes make to it."""

import ast
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from traceattn.causes.frameworks import CLASS_NAMES, Framework, framework_of_calls
from traceattn.causes.patches import (
    Change,
    DropContext,
    Insert,
    ReplaceCall,
    ReplaceStatement,
    SetArgument,
    SetOption,
    UnpatchableError,
    Wrap,
)
from traceattn.causes.source_files import CallNode, SourceFile, Statement
from traceattn.timeline.modules import Location
from traceattn.trace.formats.recording import Place, ScriptCall, Value
from traceattn.trace.formats.trial import Observed

# The functions behind the kinds of call that are noted without a name. Python 3.10 gives only a call's line.
_CALLEES = {
    "checkpoint": "checkpoint",
    "sdpa": "scaled_dot_product_attention",
    "sdpa-kernel": "sdpa_kernel",
    "gc": "collect",
    "empty-cache": "empty_cache",
    "deterministic": "use_deterministic_algorithms",
    "matmul-precision": "set_float32_matmul_precision",
}


class Sources:
    """Of the script as it is. Only the user's own files are in it, and never those of an installed library."""

    def __init__(self, observed: Observed, settings: Mapping[str, Value], *, on_gpu: bool) -> None:
        self.settings, self.on_gpu = settings, on_gpu
        self.framework: Framework = framework_of_calls(observed.calls)
        # A match may come from a patched run, whose lines have moved.
        self.unpatched_source: Callable[[str], str] = lambda source: source
        self._observed = observed
        self._files: dict[str, SourceFile] = {}

    def file(self, path: str) -> SourceFile:
        """Each is read once, so that all patches are of one state of it."""
        if (real := os.path.realpath(path)) not in self._files:
            self._files[real] = SourceFile(path)
        return self._files[real]

    def files(self) -> Iterator[SourceFile]:
        for path in self._observed.files:
            with suppress(UnpatchableError):
                yield self.file(path)

    def file_named(self, name: str) -> SourceFile:
        """A trace has no folders."""
        found = [file for file in self.files() if file.name == name]
        if len(found) != 1:
            raise UnpatchableError(f"{name} is not one of the script's own files, or several have that name")
        return found[0]

    def noted(self, kind: str) -> list[ScriptCall]:
        return [call for call in self._observed.calls if call.kind == kind]

    def own(self, kind: str) -> list[ScriptCall]:
        """Those that the user's code made itself, one for each place."""
        return list({call.stack[0]: call for call in self.noted(kind) if call.stack and not call.library}.values())

    def node_of(self, call: ScriptCall) -> CallNode:
        return self.file(call.stack[0].file).call_at(call.stack[0], call.name or _CALLEES.get(call.kind, ""))

    def statement_of(self, place: Place) -> Statement:
        return self.file(place.file).statement_at(place.line)

    def statement_of_match(self, location: Location) -> Statement:
        name, _, line = self.unpatched_source(location.source or "").rpartition(":")
        if not line.isdecimal() or location.library_source:
            raise UnpatchableError("it needs an edit" + (f" in {location.text}" if location.text else ""))
        return self.file_named(name).statement_at(int(line))

    def assignments_to(self, target: str) -> list[Statement]:
        """The statements whose target ends so, such as `cudnn.benchmark`."""
        statements = (one for file in self.files() for one in file.statements() if isinstance(one.node, ast.Assign))
        return [one for one in statements if ast.unparse(one.node).partition(" = ")[0].endswith(target)]

    def calls_named(self, name: str) -> list[CallNode]:
        """For what the recorder cannot see being called."""
        return [call for file in self.files() if name in file.text for call in file.calls() if call.name == name]

    @property
    def framework_values(self) -> Mapping[str, Value]:
        return next((call.values for call in self.noted(self.framework)), {})

    def set_arguments(self, call: CallNode, positions: Sequence[str] = (), /, **codes: str | None) -> list[Change]:
        """An argument that comes from the command line is changed there. `positions` are the first parameters."""
        changes: list[Change] = []
        for name, code in codes.items():
            position = positions.index(name) if name in positions else None
            present = call.argument(name, position)
            if code is not None and (option := self._set_option(present, code)):
                changes.append(option)
            elif code is not None or present is not None:
                changes.append(SetArgument(call.file.path, call.end, name, code, position))
        return changes

    def set_in_framework(self, codes: Mapping[str, str]) -> list[Change]:
        """In the arguments of Trainer, of Lightning's Trainer or of the Accelerator."""
        if own := self.own(self.framework):
            return self.set_arguments(self.node_of(own[0]), **codes)
        prefix = "trainer." if self.framework == "lightning" else ""
        options = [self._option_for(prefix + name, code) for name, code in codes.items()]
        if None in options:
            wanted = ", ".join(f"{name}={code}" for name, code in codes.items())
            raise UnpatchableError(f"a library makes the {CLASS_NAMES[self.framework]}, so give it {wanted}")
        return [option for option in options if option]

    def _set_option(self, value: ast.expr | None, code: str) -> SetOption | None:
        """For a value such as `args.workers`."""
        is_parsed = isinstance(value, ast.Attribute) and not isinstance(value.value, ast.Call)
        return self._option_for(value.attr, code) if is_parsed and isinstance(value, ast.Attribute) else None

    def _option_for(self, attribute: str, code: str) -> SetOption | None:
        options = [option for option in self._observed.options if option.attribute == attribute]
        try:
            value = ast.literal_eval(code)
        except (ValueError, SyntaxError):
            return None
        if not options or value is None:
            return None
        flags = tuple(flag for option in options for flag in option.flags)
        if with_value := next((option for option in options if option.sets is None), None):
            return SetOption(flags, True, (max(with_value.flags, key=_is_long), str(value)))
        if not isinstance(value, bool):
            return None
        negated = [flag for flag in flags if flag.startswith("--no-") and options[0].sets and not value]
        setting = [max(option.flags, key=_is_long) for option in options if option.sets == value]
        return SetOption(flags, False, tuple([*setting, *negated][:1]))

    def delete(self, call: CallNode) -> list[Change]:
        """Takes out a call that is a statement of its own, or an item of a `with`."""
        statement, parent = call.statement, call.parent
        if isinstance(parent, ast.withitem) and isinstance(statement.node, ast.With) and parent.optional_vars is None:
            return [DropContext(call.file.path, statement.start, statement.node.items.index(parent))]
        if call.node.args and (option := self._set_option(call.node.args[0], "False")):
            return [option]
        if not isinstance(parent, ast.Expr):
            raise UnpatchableError(f"the result of {call.name}() at {statement.source} is used, so take it out by hand")
        return self.delete_statement(statement)

    def delete_calls(self, calls: Sequence[ScriptCall]) -> list[Change]:
        return [change for call in calls for change in self.delete(self.node_of(call))]

    def delete_statement(self, statement: Statement) -> list[Change]:
        around = statement.file.parents[statement.node]
        if isinstance(around, ast.If) and around.body == [statement.node]:
            if option := self._set_option(around.test, "False"):
                return [option]
            # An `if` that would be left empty goes too, unless its test may do something or it is an `elif`.
            has_effect = any(isinstance(node, ast.NamedExpr) for node in ast.walk(around.test))
            if not around.orelse and not has_effect and statement.file.code(around).startswith("if"):
                statement = Statement(statement.file, around)
        return [ReplaceStatement(statement.file.path, statement.start, None)]

    def importing(self, file: SourceFile, code: str) -> list[Change]:
        """The imports that a piece of code needs, and that the file lacks."""
        used = [name for name in ("contextlib", "functools", "torch", "timm") if f"{name}." in code]
        lines = [f"import {name}" for name in used if not file.binds(name)]
        if "sdpa_kernel(" in code and not (file.binds("sdpa_kernel") and file.binds("SDPBackend")):
            lines.append("from torch.nn.attention import SDPBackend, sdpa_kernel")
        return [Insert(file.path, file.last_import().start, line) for line in lines]

    def replace(self, call: CallNode, code: str) -> list[Change]:
        return [*self.importing(call.file, code), ReplaceCall(call.file.path, call.end, code)]

    def insert(self, statement: Statement, code: str, *, before: bool = False) -> list[Change]:
        return [*self.importing(statement.file, code), Insert(statement.file.path, statement.start, code, before)]

    def at_start(self, code: str) -> list[Change]:
        """After the imports of the main script."""
        main = next(self.files(), None)
        if main is None:
            raise UnpatchableError(f"the script has no file of its own, to which `{code}` could be added")
        return self.insert(main.last_import(), code)

    def assignment_of(self, model: ScriptCall) -> tuple[Statement, str]:
        """The statement that gives a model its name, which may be in the caller of a function that returns it."""
        for place in model.stack:
            call = self.file(place.file).call_at(place, model.name)
            if isinstance(call.receiver, ast.Assign | ast.AnnAssign) and call.statement.target:
                return call.statement, call.statement.target
            if not isinstance(call.receiver, ast.Return | ast.Lambda):
                break
        raise UnpatchableError(f"the {model.name} gets no name where it is made, after which a line could go")

    def models(self) -> list[ScriptCall]:
        if not (models := [model for model in self.noted("model") if model.stack]):
            raise UnpatchableError("the recorder did not see where the model is made")
        return models

    def after_models(self, template: str) -> list[Change]:
        """`template` has {model} for a model's name."""
        named = dict.fromkeys(map(self.assignment_of, self.models()))
        return [change for statement, name in named for change in self.insert(statement, template.format(model=name))]

    def contexts_around_model(self, name: str) -> list[CallNode]:
        """The calls of this name that open a `with` around the model's call."""
        places = [place for call in self.noted("forward") for place in call.stack]
        around = {one.node for place in places for one in self.statement_of(place).within_function()}
        return [
            one
            for one in self.calls_named(name)
            if isinstance(one.parent, ast.withitem) and one.statement.node in around
        ]

    def around_pass(self, context: str, *, with_backward: bool) -> list[Change]:
        """Puts the calls of the model and the loss under a `with`, and the backward pass too if that is wanted."""
        forwards = [call for call in self.noted("forward") if call.stack]
        if not forwards:
            raise UnpatchableError("the recorder did not see where the model is called")
        spans = [self.pass_span(call, with_backward=with_backward) for call in forwards]
        outer = [one for one in dict.fromkeys(spans) if not any(other != one and _holds(other, one) for other in spans)]
        return [change for first, last in outer for change in self.wrap(first, last, context)]

    def wrap(self, first: Statement, last: Statement, context: str) -> list[Change]:
        return [*self.importing(first.file, context), Wrap(first.file.path, first.start, last.start, context)]

    def pass_span(self, forward: ScriptCall, *, with_backward: bool) -> tuple[Statement, Statement]:
        """From the statement that leads to the model's call to the last that assigns before the backward pass."""
        ends = [self.statement_of(place) for call in self.noted("backward") for place in call.stack]
        for place in forward.stack:
            for first in self.statement_of(place).within_function():
                block = first.block[first.block.index(first.node) :]
                holders = [block.index(one.node) for end in ends for one in end.within_function() if one.node in block]
                if not holders:
                    continue
                stop = min(holders)
                assigning = [at for at in range(stop) if isinstance(block[at], ast.Assign | ast.AugAssign | ast.With)]
                last = stop if with_backward else max(assigning, default=0)
                return first, Statement(first.file, block[last])
        alone = self.statement_of(forward.stack[0])
        return alone, alone


def _holds(outer: tuple[Statement, Statement], inner: tuple[Statement, Statement]) -> bool:
    last_line = outer[1].node.end_lineno or 0
    return outer[0].file is inner[0].file and outer[0].start <= inner[0].start and inner[1].node.lineno <= last_line


def _is_long(flag: str) -> bool:
    return flag.startswith("--")
