"""Edits of source text, on files as people save them, and the diffs that git must accept."""

import ast
import subprocess

import pytest

from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.sources import Sources
from traceattn.trace.formats.recording import Place, ScriptCall
from traceattn.trace.formats.trial import Observed, Option
from traceattn.trials.variants import make_variant

OPTIONS = (Option("workers", ("-j", "--workers")), Option("debug", ("--debug",), sets=True))


@pytest.fixture
def patched(tmp_path, monkeypatch):
    """Makes an edit, applies its diff with git, and gives the file's text and the variant."""
    monkeypatch.chdir(tmp_path)

    def apply(source, edit, command=("python", "train.py"), name="train.py", calls=()):
        path = tmp_path / name
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        noted = tuple(ScriptCall(kind, stack=tuple(Place(str(path), line) for line in lines)) for kind, *lines in calls)
        sources = Sources(Observed(files=(str(path),), options=OPTIONS, calls=noted), {}, on_gpu=False)
        variant = make_variant(command, sources, {"fix": Patch(edit(sources))})
        if variant.patched:
            subprocess.run(["git", "apply", "-"], input=variant.diff(), check=True)
            assert path.read_bytes() == variant.patched[str(path.resolve())]
        return path.read_bytes() if isinstance(source, bytes) else path.read_text(), variant

    return apply


def set_in_f(*positions, **codes):
    return lambda sources: sources.set_arguments(sources.calls_named("f")[0], positions, **codes)


def delete_f(sources):
    return sources.delete(sources.calls_named("f")[0])


@pytest.mark.parametrize(
    ("before", "edit", "after"),
    [
        ("f()\n", set_in_f(a="1"), "f(a=1)\n"),
        ("f(x,  a = 0)  # why\n", set_in_f(a="1"), "f(x,  a = 1)  # why\n"),
        ("f(\n    x,\n    b=2,  # two\n)\n", set_in_f(a="1"), "f(\n    x,\n    b=2,  # two\n    a=1,\n)\n"),
        ("f(\n    x\n)\n", set_in_f(a="1"), "f(\n    x,\n    a=1\n)\n"),
        ("f(x, **more)\n", set_in_f(a="1"), 'f(x, **{**more, "a": 1})\n'),
        ("f(x, a=0, b=2)\n", set_in_f(a=None, b=None), "f(x)\n"),
        (
            "f(q, mask, 0.1)\n",
            set_in_f("q", "mask", "p", "causal", mask=None, causal="1"),
            "f(q, None, 0.1, causal=1)\n",
        ),
        ("y = 'é€' + g(f(x)).h()\n", set_in_f(a="1"), "y = 'é€' + g(f(x, a=1)).h()\n"),
        ("g()\n\n# about both\nf()\nh()\n", delete_f, "g()\n\n# about both\nh()\n"),
        ("for x in y:\n    if x % 2:\n        f()\n    h()\n", delete_f, "for x in y:\n    h()\n"),
        ("def g():\n    f()\n", delete_f, "def g():\n    pass\n"),
        ("with f():\n    # inside\n    g()\n    h()\n", delete_f, "# inside\ng()\nh()\n"),
        ("with g(), f():\n    h()\n", delete_f, "with g():\n    h()\n"),
    ],
)
def test_an_edit_changes_nothing_else(patched, before, edit, after):
    assert patched(before, edit)[0] == after


@pytest.mark.parametrize(
    "template",
    [
        b"import os\r\nif os:\r\n\tf(%s)\r\n",
        b"\xef\xbb\xbfimport os\nf(%s)",
        b"# coding: latin-1\n'\xe9'; f(%s)\n",
        b"\x0c\nf(%s)\n",
    ],
    ids=["CRLF and tabs", "BOM and no last newline", "latin-1", "form feed"],
)
def test_a_file_keeps_its_encoding_and_line_ends(patched, template):
    assert patched(template % b"", set_in_f(a="1"), name="my train.py")[0] == template % b"a=1"


@pytest.mark.parametrize("source", ["x = f()\n", "g(); f()\n"])
def test_a_call_that_cannot_simply_go_is_left_to_the_user(patched, source):
    with pytest.raises(UnpatchableError, match="by hand"):
        patched(source, delete_f)


@pytest.mark.parametrize(
    ("source", "edit", "typed", "changed"),
    [
        ("f(n=args.workers)\n", set_in_f(n="4"), "train.py -j 0 --lr 1", "train.py --lr 1 --workers 4"),
        ("f(n=args.workers)\n", set_in_f(n="4"), "-j 2 train.py --workers=0", "-j 2 train.py --workers 4"),
        ("if args.debug:\n    f()\n", delete_f, "train.py --debug data", "train.py data"),
    ],
)
def test_a_setting_from_the_command_line_is_changed_there(patched, source, edit, typed, changed):
    text, variant = patched(source, edit, ["/usr/bin/run", *typed.split()])
    assert (text, variant.diff_text(), variant.command_text()) == (source, None, f"run {changed}")


LOOP = """from torch import nn
for x in data:
    # the pass
    y = model(x)
    loss = criterion(y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def test_contexts_nest_around_the_pass_and_bring_their_imports(patched):
    def edit(sources):
        return sources.around_pass("torch.autocast()", with_backward=False) + sources.around_pass(
            "g()", with_backward=True
        )

    text, variant = patched(LOOP, edit, calls=[("forward", 4), ("backward", 7)])
    assert text.splitlines() == [
        "from torch import nn",
        "import torch",
        "for x in data:",
        "    # the pass",
        "    with g():",
        "        with torch.autocast():",
        "            y = model(x)",
        "            loss = criterion(y)",
        "        optimizer.zero_grad()",
        "        loss.backward()",
        "    optimizer.step()",
    ]
    assert variant.added_lines() == ("import torch", "with g():", "with torch.autocast():")
    assert variant.original_source("train.py:11") == "train.py:8"
    assert len(ast.parse(text).body) == 3
