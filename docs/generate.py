"""Writes the entries of causes.md from the causes' own files: python docs/generate.py"""

import inspect
from pathlib import Path

from traceattn.causes.cause import Cause
from traceattn.causes.frameworks import CLASS_NAMES
from traceattn.causes.registry import CAUSES

PAGE = Path(__file__).with_name("causes.md")
MARKER = "<!-- docs/generate.py writes the rest of this page. -->"


def entry(cause: Cause) -> str:
    facts = [f"The finding is `{cause.code}`."]
    if cause.cost:
        facts.append(f"The fix costs {cause.cost}.")
    if not cause.is_fix:
        facts.append(f"Its gain is that of `--what-if {cause.scenario.text}`.")
    code = list(cause.lines)
    for framework, arguments in cause.arguments.items():
        given = ", ".join(f"{name}={value}" for name, value in arguments.items())
        code.append(f"{'lightning.' * (framework == 'lightning')}{CLASS_NAMES[framework]}(..., {given})")
    blocks = [f"### {cause.name}", f"{inspect.getdoc(cause)}\n{' '.join(facts)}"]
    return "\n\n".join([*blocks, "\n".join(["```", *code, "```"])] if code else blocks)


def page() -> str:
    parts = [PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER]
    for title, is_fix in (("Fixes", True), ("Causes that no one change cures", False)):
        causes = [cause for _, cause in sorted(CAUSES.items()) if cause.is_fix == is_fix]
        parts += [f"## {title}", ", ".join(f"[`{one.name}`](#{one.name})" for one in causes), *map(entry, causes)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
