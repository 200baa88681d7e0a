import gzip
import json
import lzma
from pathlib import Path

import pytest
import zstandard


class Trace:
    """A trace read with the standard library, so that these tests do not rest on our own reader."""

    def __init__(self, path: Path):
        opener = {".gz": gzip.open, ".xz": lzma.open, ".zst": zstandard.open}.get(path.suffix, open)
        with opener(path, "rb") as file:
            self.json = json.load(file)
        self.recorded = self.json.get("traceattn")
        self.host = self.of("cpu_op", "user_annotation")
        self.steps = sorted((e for e in self.host if e["name"].startswith("ProfilerStep#")), key=lambda e: e["ts"])

    def of(self, *categories):
        return [event for event in self.json["traceEvents"] if event.get("cat") in categories]

    def per_step(self, prefix):
        """How many host events with such a name lie wholly inside each step."""
        named = [event for event in self.host if event["name"].startswith(prefix)]
        return [
            sum(step["ts"] <= e["ts"] and e["ts"] + e["dur"] <= step["ts"] + step["dur"] for e in named)
            for step in self.steps
        ]


@pytest.fixture
def read():
    return Trace
