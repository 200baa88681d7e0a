"""Blocks and cells whose steps nobody marks."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

import traceattn
from traceattn.causes.finding import Finding
from traceattn.recorder.options import Options
from traceattn.recorder.recorder import Recorder

torch = pytest.importorskip("torch")

QUICK = {"skip": 2, "timed": 2, "warmup": 1, "active": 2}
STEPS = Options(**QUICK).total_steps


@pytest.fixture
def model():
    return torch.nn.Linear(4, 4)


def test_an_optimizer_and_its_scheduler_from_before_the_block(model, tmp_path):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 10)
    own_step, own_call = optimizer.step, torch.nn.Module.__call__
    for folder in ("first", "again"):
        with traceattn.recording(tmp_path / folder, **QUICK) as recording:
            for _ in range(3 * STEPS):  # an evaluation, which is long enough to be recorded
                model(torch.ones(2, 4))
            for _ in range(STEPS):
                for _ in range(2):
                    model(torch.ones(2, 4)).sum().backward()
                optimizer.step()
        assert (recording.report.ops.op == "aten::linear").sum() == 2 * len(recording.report.steps) == 4
    assert optimizer.step is own_step and torch.nn.Module.__call__ is own_call


def test_a_mark_has_the_last_word(model, tmp_path):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with traceattn.recording(tmp_path, **QUICK) as recording:
        for _ in range(STEPS):
            for _ in range(3):
                model(torch.ones(2, 4)).sum().backward()
                optimizer.step()
            recording.step()
    assert (recording.report.ops.op == "aten::linear").sum() == 3 * len(recording.report.steps) == 6


def test_calls_of_the_model_are_steps_where_nothing_trains(model, tmp_path):
    with traceattn.recording(tmp_path, **QUICK) as recording:
        for _ in range(STEPS):
            model(torch.ones(2, 4))
    assert len(recording.report.steps) == 2
    with pytest.raises(traceattn.TraceError, match="took no optimizer step"), traceattn.recording(tmp_path / "none"):
        pass


def test_a_profile_that_is_repeated_is_announced_once(model, tmp_path):
    said = []
    with Recorder(tmp_path, Options(**QUICK), said.append) as recorder:
        for step in range(3 * STEPS):
            model(torch.ones(2, 4))
            if step == STEPS - 1:
                torch.save({}, tmp_path / "checkpoint")
            recorder.step()
    assert [text for text in said if text.startswith("Writing")] == ["Writing rank0.json.gz"]
    assert len(traceattn.load(recorder.paths).steps) == 2


def test_a_finding_reads_as_text():
    finding = Finding(code="a", kind="advice", text="Range \x1b[2J.", fix="bf16", lines=("x = 1",))
    assert repr(finding) == "bf16 (advice): Range \ufffd[2J.\n    x = 1"


CELLS = [
    "%load_ext traceattn",
    """import torch, traceattn
from transformers import Trainer, TrainingArguments
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)
    def forward(self, x):
        x = self.linear(x)
        return {"loss": torch.nn.functional.scaled_dot_product_attention(x, x, x).mean()}
arguments = TrainingArguments(
    "out", max_steps=45, gradient_accumulation_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
)
trainer = Trainer(Model(), arguments, train_dataset=[{"x": torch.ones(2, 4, 8)}] * 800)""",
    """with traceattn.recording() as recording:
    trainer.train()
assert recording.report.attention["count"].tolist() == [2, 2]
assert {"transformers", "accelerate"} <= recording.report.to_dict()["environment"]["versions"].keys()""",
    """%%traceattn --timed 3
for _ in range(30):
    trainer.model(torch.ones(1, 2, 4, 8))["loss"].cos().backward()
    trainer.optimizer.step()
kept = 1""",
    "print(kept, *sorted(set(Out[4].ops.source.dropna())))",
    "%%traceattn --timed 0\nprint('ran')",
]


def test_a_notebook_records_a_trainer_and_a_cell(tmp_path):
    pytest.importorskip("transformers")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown, sources, empty = (cell.outputs for cell in notebook.cells[3:])
    assert 'class="verdict"' in shown[-1].data["text/html"] and "Attention is" in shown[-1].data["text/plain"]
    assert re.match(r"1 In\[2\]:8 In\[2\]:9 In\[4\]:3 In\[4\]:4\b", sources[0].text)
    assert "ran" in empty[0].text and "Nothing was recorded" in empty[-1].text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "traces"]
