"""Tries fixes on the scenes, and stores each row: python scene_trials.py FOLDER SCENE:FIX+FIX ...

Each run needs a process of its own. Forking one spares it the import of torch.
"""

import functools
import gc
import importlib
import multiprocessing
import sys
import traceback
from pathlib import Path
from types import ModuleType

import msgspec
import torch
import torch._dynamo
import torch._functorch.aot_autograd

import traceattn
from traceattn.api.report import advisor_of
from traceattn.api.result import summary_of
from traceattn.recorder.attribution.script_calls import noting_calls
from traceattn.recorder.options import Options
from traceattn.recorder.recorder import Recorder
from traceattn.recorder.trial.observer import Observer
from traceattn.trace.formats.trial import Observed, RunConfig
from traceattn.trials.judging import judge, took_effect
from traceattn.trials.planning import Candidate, Planner
from traceattn.trials.runs import Run

SCENES = Path(__file__).resolve().with_name("scenes.py")


def record(folder, scene, source):
    folder.mkdir(parents=True)
    config = RunConfig(
        redraw=folder.name == "rerun", read_masks=folder.name == "masks", heartbeat_folder=str(folder.parent)
    )
    observer = Observer(msgspec.json.encode(config).decode())
    script = sys.modules["scenes"] = ModuleType("scenes")
    script.__file__ = str(SCENES)
    with noting_calls():
        exec(compile(source, str(SCENES), "exec"), vars(script))
        with Recorder(folder, Options(timed=2, warmup=1, active=1)) as recorder:
            for _ in script.SCENES[scene]():
                observer.on_step(recorder.phase)
                recorder.step()
                if recorder.done:
                    break
    (folder / "observed.txt").write_text(observer.result())


def recorded(folder, scene, source):
    if not folder.exists():
        child = multiprocessing.get_context("fork").Process(target=record, args=(folder, scene, source))
        child.start()
        child.join()
    report = traceattn.load(folder / "rank0.json.gz")
    observed = msgspec.json.decode((folder / "observed.txt").read_text(), type=Observed)
    return Run(summary_of(report), advisor_of(report), (observed,), str(folder))


def try_fixes(folder, scene, name):
    base = recorded(folder / "baseline", scene, SCENES.read_bytes())
    if name in ("baseline", "rerun", "masks"):
        recorded(folder / name, scene, SCENES.read_bytes())
        return
    planner = Planner(base, ["python", str(SCENES)])
    row = planner.candidate(tuple(name.split("+")), planner.original, base, was_asked=True)
    if isinstance(row, Candidate):
        run = recorded(folder / name, scene, row.variant.patched[str(SCENES)])
        idle = [f"{fix} took no effect" for fix in row.fixes if not took_effect(fix, base, run)]
        row = judge(row.variant, base, None, run, [*row.notes, *idle])
    (folder / f"{name}.row").write_bytes(msgspec.json.encode(row))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # Inductor takes a minute on a CPU.
    importlib.import_module("transformers.models.llama.modeling_llama")
    gc.freeze()  # The recorder collects garbage, which would copy all of torch into each child.
    for one in sys.argv[2:]:
        scene, name = one.split(":")
        try:
            try_fixes(Path(sys.argv[1], scene), scene, name)
        except Exception:  # so that only this one's test fails
            traceback.print_exc()
