"""Patches a small script as `try` would, with comments in place of what the recorder notes."""

import ast

from traceattn.causes.registry import FIXES
from traceattn.causes.sources import Sources
from traceattn.trace.formats.recording import Place, ScriptCall
from traceattn.trace.formats.trial import Observed
from traceattn.trials.variants import make_variant


def split_diff(diff):
    """The script before and after, and (line, note) for each comment such as `# @loader DataLoader num_workers=0`.

    The marks of the diff stand in the column of its closing quotes.
    """
    *lines, margin = diff.split("\n")[1:]
    before, after, notes = [], [], []
    for line in lines:
        mark, (code, _, note) = line[len(margin)], line[len(margin) + 1 :].partition("  # @")
        before += [f"{code}\n"] * (mark != "+")
        after += [f"{code}\n"] * (mark != "-")
        notes += [(len(before), note)] * bool(note)
    return "".join(before), "".join(after), notes


def patch_of(fix, report, folder, script, notes, settings=None):
    """The patched script, and the patch's risk."""
    path = folder / "train.py"
    path.write_text(script)
    calls = tuple(_noted(Place(str(path), line), *note.split()) for line, note in notes)
    sources = Sources(Observed(calls=calls, files=(str(path),)), settings or {}, on_gpu=True)
    patch = FIXES[fix].patch(report._advisor.detect(fix)[0], sources)
    (patched,) = make_variant(["train.py"], sources, {fix: patch}).patched.values()
    return patched.decode(), patch.risk


def _noted(place, kind, *words):
    values = {key: ast.literal_eval(value) for key, _, value in (word.partition("=") for word in words) if value}
    name = next((word for word in words if "=" not in word), "")
    return ScriptCall(kind, name, (place,), values.pop("library", None), values)
