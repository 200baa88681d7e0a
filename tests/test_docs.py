import re
import runpy
import shlex
from pathlib import Path

import pytest

import traceattn
from traceattn.benchmark.records import BenchRow
from traceattn.causes.registry import CAUSES, FIXES
from traceattn.cli import program
from traceattn.waits.parts import PARTS

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text(encoding="utf-8") for path in (*ROOT.glob("README.md"), *ROOT.glob("[bds]*/*.md"))}
README = PAGES[ROOT / "README.md"]


def undocumented(names, *pages):
    text = "".join(PAGES[ROOT / "docs" / page] for page in pages)
    return sorted(name for name in set(names) if not re.search(rf"`{re.escape(name)}(\[\])?`", text))


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_report_shown_is_real(page, command, tmp_path):
    (tmp_path / "sample_traces").symlink_to(ROOT / "sample_traces")
    typed, shown = re.search(r"(?s)```console\n\$ traceattn (report .*?)\n(.*?)```", PAGES[ROOT / page]).groups()
    assert command(*typed.split()).stdout == shown


def test_the_readmes_python_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(re.search(r"(?s)```python\n(.*?)```", README)[1])
    assert "Attention is 7% of this step." in capsys.readouterr().out


def test_every_documented_command_parses():
    code = "".join(block for text in PAGES.values() for block in text.split("```")[1::2])
    lines = re.findall(r"(?m)^traceattn \w+ [^\[\n]*$", code)
    assert len(lines) > 15
    for _, name, *arguments in (shlex.split(line, comments=True) for line in lines):
        program.get_command(None, name).make_context(name, arguments)


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / target).resolve() if target else path
            assert target.exists(), (path.name, target)
            headings = re.findall(r"(?m)^#+ (.*)", PAGES.get(target, ""))
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings
            ], anchor


def test_every_column_key_and_code_is_documented(loaded):
    report = loaded("eager_gpt")
    comparison = traceattn.compare(loaded("vit_b512_flash"), loaded("vit_b512_cudnn"))
    names = (
        "steps",
        "attention",
        "calls",
        "kernels",
        "ops",
        "waits",
        "layers",
        "ranks",
        "collectives",
        "modules",
        "memory",
    )
    frames = [getattr(report, name) for name in names]
    ranking = traceattn.compare(*map(loaded, ("vit_b512_flash", "vit_b512_cudnn", "vit_b512_flash")))
    frames += [comparison.changes, comparison.attention, comparison.ops, ranking.runs]
    columns = {column for frame in frames for column in frame} - {f"{part}_ms" for part in PARTS}
    assert undocumented([*columns, *BenchRow.__struct_fields__], "python.md") == []
    assert undocumented(PARTS, "waits.md") == []

    def keys(value):
        if isinstance(value, list):
            return [key for item in value for key in keys(item)]
        free_form = (
            "budget_ms",
            "true_budget_ms",
            "change_ms",
            "versions",
            "host_wait_by_phase_ms",
            "by_phase_mb",
            "where",
        )
        items = value.items() if isinstance(value, dict) else ()
        return [name for key, inner in items for name in [key, *keys(None if key in free_form else inner)]]

    assert (
        undocumented(
            keys([one.to_dict() for one in (loaded("gpt2_fp32"), loaded("gpt_mask"), comparison, ranking)]),
            "json.md",
            "python.md",
        )
        == []
    )
    source = "".join(path.read_text(encoding="utf-8") for path in [*ROOT.glob("traceattn/**/*.py")])
    codes = re.findall(r'(?:code=|_finding\(\s*|_note\(\s*|_advice\(\s*|summary, )"([a-z0-9-]+)"', source)
    assert len(codes) > 50
    named = [*codes, *FIXES, *(cause.code for cause in CAUSES.values())]
    assert undocumented(named, *(path.name for path in ROOT.glob("docs/*.md"))) == []


def test_the_causes_entries_are_those_of_their_files():
    assert runpy.run_path(ROOT / "docs/generate.py")["page"]() == PAGES[ROOT / "docs/causes.md"]


def test_the_example_of_a_cause_is_real():
    shown = re.findall(r"(?s)```python\n(.*?)```", PAGES[ROOT / "docs/development.md"])
    sources = ("traceattn/causes/known/tf32.py", "tests/cause_cases.py")
    for code, source in zip(shown, sources, strict=True):
        assert code.split() and " ".join(code.split()) in " ".join((ROOT / source).read_text().split())
