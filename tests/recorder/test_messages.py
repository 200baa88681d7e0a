"""What traceattn says from inside a training, whose ranks share one stderr."""

import io
import os
import socket
import subprocess
import sys

import pytest

from traceattn.recorder.messages import say

SCRIPT = """
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(40):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs local sockets that keep writes apart")
@pytest.mark.parametrize("verb", ["watch", "record"])
def test_each_line_is_one_write_so_that_no_other_rank_can_split_it(verb, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(SCRIPT)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}  # as under torchrun
    command = [sys.executable, "-m", "traceattn", verb, "-o", "out", "train.py"]
    with ours, subprocess.Popen(command, cwd=tmp_path, env=unbuffered, stderr=theirs) as process:
        theirs.close()
        writes = list(iter(lambda: ours.recv(1 << 16), b""))
    lines = [write for write in writes if write.startswith(b"traceattn: ")]
    assert process.returncode == 0 and lines
    assert [line for line in lines if not line.endswith(b"\n")] == []


def test_without_a_stderr_nothing_raises_or_goes_to_the_scripts_stdout(capsys, monkeypatch):
    closed = io.StringIO()
    closed.close()
    for stream in (None, closed):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            say("watching")
    assert capsys.readouterr() == ("", "")
