import pytest

from traceattn.errors import TraceError
from traceattn.recorder.options import Options

torch = pytest.importorskip("torch")

from traceattn.recorder.demo.training import run_demo  # noqa: E402

QUICK = Options(skip=1, timed=1, warmup=1, active=1)


def test_each_backend_really_runs(tmp_path, read):
    paths = run_demo(["flash", "math", "eager"], 2, tmp_path, QUICK)
    assert paths == {name: [tmp_path / name / "rank0.json.gz"] for name in ("flash", "math", "eager")}
    ops = ("aten::_scaled_dot_product_flash", "aten::_scaled_dot_product_attention_math")
    ran = {name: [read(path).per_step(op) != [0] for op in ops] for name, (path,) in paths.items()}
    assert ran == {"flash": [True, False], "math": [False, True], "eager": [False, False]}
    assert not torch.distributed.is_initialized()


def test_one_backend_writes_into_the_folder_itself(tmp_path):
    assert run_demo(["default"], 2, tmp_path, QUICK) == {"default": [tmp_path / "rank0.json.gz"]}


@pytest.mark.parametrize(
    ("backends", "batch", "message"),
    [(["fast"], 1, "got fast"), (["math", "math"], 1, "twice"), (["math"], 0, "at least 1")],
)
def test_bad_requests_are_refused(tmp_path, backends, batch, message):
    with pytest.raises(TraceError, match=message):
        run_demo(backends, batch, tmp_path, QUICK)


def test_a_backend_that_the_device_lacks_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(TraceError, match=r"needs a CUDA GPU\. Choose from default, flash, math, eager"):
        run_demo(["cudnn"], 1, tmp_path, QUICK)
