"""Each test runs a script in a Python of its own, because the patches last for the life of a process."""

import json
import os
import subprocess
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from traceattn.recorder.scratch.remotes import tracker_environment

SWITCH_OFF = """
from traceattn.recorder.scratch.remotes import switch_off_remotes
switch_off_remotes(FOLDER, notes.append)
"""


@pytest.fixture
def run(tmp_path, root):
    """Runs a script beside stand-in modules. Gives the script's variable `result`, and what was noted."""

    def run(script, modules=None, *, switched_off=True, **variables):
        for name, source in (modules or {}).items():
            package = tmp_path.joinpath(*name.split("."))
            package.mkdir(parents=True, exist_ok=True)
            (package / "__init__.py").write_text(textwrap.dedent(source))
        parts = [
            f"import json, os; notes = []; result = None; FOLDER = {str(tmp_path / 'scratch')!r}",
            SWITCH_OFF if switched_off else "",
            textwrap.dedent(script),
            "print(json.dumps([result, notes]))",
        ]
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHONPATH": str(root), **variables}
        command = [sys.executable, "-c", "\n".join(parts)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.fixture
def server():
    """A server on this machine that answers every read with `weights`, and lists the other requests in `writes`."""
    writes = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"Content-Length": "7", "ETag": '"abc"', "X-Repo-Commit": "a" * 40}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"weights")

        def do_POST(self):
            writes.append(f"{self.command} {self.path}")
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.do_GET()

        do_PUT = do_DELETE = do_PATCH = do_POST

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        server.url, server.writes = f"http://127.0.0.1:{server.server_port}", writes
        yield server
        server.shutdown()


def test_wandb_goes_offline_unless_the_user_has_disabled_it(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    assert tracker_environment("/scratch")["WANDB_MODE"] == "offline"
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert tracker_environment("/scratch")["WANDB_MODE"] == "disabled"


WANDB = {
    "wandb.sdk.wandb_run": """
        class Run:
            id, name, entity, project = "abc", None, "", "gpt"
            def use_artifact(self, artifact_or_name, type=None): raise TypeError("offline")
    """,
    "wandb": """
        from wandb.sdk.wandb_run import Run
        class Api:
            def __init__(self, overrides): self.overrides = overrides
            def artifact(self, name, type=None): return [self.overrides, name, type]
        def init(entity=None, project=None, dir=None, mode=None, settings=None):
            run = Run()
            run.mode, run.dir = mode, dir
            return run
        def agent(sweep_id): pass
    """,
}


def test_wandb_ignores_the_scripts_mode_and_still_reads_artifacts(run):
    script = """
        import wandb
        run = wandb.init("me", "gpt", "logs", mode="online")
        assert run.dir == FOLDER
        result = [run.mode, run.name, run.use_artifact("data:v0", type="dataset")]
        result += [wandb.init(mode="disabled").mode, wandb.init(settings={"mode": "disabled"}).mode]
        try:
            wandb.agent("sweep")
        except PermissionError as error:
            result.append("--allow-writes" in str(error))
    """
    artifact = [{"project": "gpt"}, "data:v0", "dataset"]
    assert run(script, WANDB) == [["offline", "abc", artifact, "disabled", "disabled", True], ["wandb"]]


MLFLOW = {
    "mlflow": "",
    "mlflow.tracking._tracking_service.registry": """
        class TrackingStoreRegistry:
            def get_store(self, store_uri=None, artifact_uri=None): return [store_uri, artifact_uri]
    """,
    "mlflow.tracking.fluent": "_active_experiment_id = '7'",
    "mlflow.store.tracking.file_store": """
        from pathlib import Path
        from types import SimpleNamespace
        class FileStore:
            def _has_experiment(self, experiment_id): return Path(experiment_id).exists()
            def _create_experiment_with_id(self, name, experiment_id, artifact_uri, tags): Path(experiment_id).mkdir()
            def get_experiment(self, experiment_id): return Path(experiment_id).resolve(strict=True)
            def _find_run_root(self, run_id):
                return next(((run.parent.name, str(run)) for run in Path().glob(f"*/{run_id}")), (None, None))
            def create_run(self, experiment_id, user_id, start_time, tags, run_name):
                run = self.get_experiment(experiment_id) / "a1b2"
                run.mkdir()
                (run / "meta.yaml").write_text("artifact_uri: /7/a1b2/artifacts, run_id: a1b2")
                return SimpleNamespace(info=SimpleNamespace(run_id="a1b2"))
    """,
}


def test_mlflow_gets_a_local_store_that_has_the_run_to_resume(run):
    script = """
        import mlflow.tracking.fluent
        from mlflow.store.tracking.file_store import FileStore
        from mlflow.tracking._tracking_service.registry import TrackingStoreRegistry
        store = TrackingStoreRegistry().get_store("databricks", artifact_uri="s3://bucket")
        assert store == [f"{FOLDER}/mlflow/{os.getpid()}", None]
        result = [*FileStore()._find_run_root("1234"), open("7/1234/meta.yaml").read()]
    """
    assert run(script, MLFLOW) == [["7", "7/1234", "artifact_uri: /7/1234/artifacts, run_id: '1234'"], ["MLflow"]]


OTHER_TRACKERS = {
    "comet_ml": """
        def start(api_key=None, online=None): return online
        class Experiment:
            def __init__(self, api_key=None, disabled=False): self.disabled = disabled
        class ExistingExperiment(Experiment):
            def __init__(self, **kwargs): super().__init__(**kwargs)
    """,
    "neptune": """
        class Run:
            def __init__(self, with_id=None, *, mode=None): self.given = [with_id, mode]
    """,
    "clearml": """
        class Task:
            offline = False
            @classmethod
            def set_offline(cls, offline_mode=False): cls.offline = offline_mode
            @classmethod
            def init(cls, project_name=None): return [cls.offline, project_name]
    """,
}


@pytest.mark.parametrize(
    ("expression", "expected", "notes"),
    [
        ("comet_ml.start('key', True), comet_ml.start(online=True)", [False, False], ["Comet"]),
        ("comet_ml.ExistingExperiment(disabled=False).disabled", True, ["Comet"]),
        ("neptune.Run('RUN-1', mode='async').given", [None, "debug"], ["Neptune"]),
        ("neptune.Run('RUN-1', mode='read-only').given", ["RUN-1", "read-only"], ["Neptune"]),
        ("clearml.Task.init('gpt')", [True, "gpt"], ["ClearML"]),
        ("clearml.Task.set_offline(False) or clearml.Task.offline", True, ["ClearML"]),
        ("'only imported'", "only imported", []),
    ],
)
def test_a_trackers_own_switch_wins_over_the_scripts_arguments(run, expression, expected, notes):
    assert run(f"import clearml, comet_ml, neptune; result = {expression}", OTHER_TRACKERS) == [expected, notes]


def test_libraries_with_other_internals_still_import(run):
    names = ["wandb", "neptune", "clearml.config", "huggingface_hub.hf_api", "fsspec.spec", "botocore.client"]
    modules = {name: "" for module in names for name in (module, module.split(".")[0])}
    assert run(f"import {', '.join(names)}", modules) == [None, []]


def test_the_start_of_a_process_imports_nothing_slow(run):
    script = "import sys; result = sorted({'inspect', 'pathlib', 'shutil', 'tempfile'} & set(sys.modules))"
    assert run(script) == run(script, switched_off=False)


def test_pushes_to_the_hub_send_nothing_and_downloads_work(run, server):
    pytest.importorskip("huggingface_hub")
    script = """
        import huggingface_hub as hub
        api = hub.HfApi()
        result = [
            hub.create_repo("gpt").repo_id,
            api.create_repo(repo_id="me/text", repo_type="dataset").repo_type,
            hub.upload_file(path_or_fileobj=b"new", path_in_repo="model.pt", repo_id="me/gpt").repo_url.repo_id,
            api.upload_folder(repo_id="me/gpt", folder_path=".", run_as_future=True).result().repo_url.repo_id,
            api.delete_file("model.pt", "me/gpt").repo_url.repo_id,
            api.create_commit("me/gpt", [], commit_message="step 5").commit_message,
            hub.delete_repo("me/gpt"),
            hub.delete_branch("me/gpt", branch="old"),
            api.super_squash_history("me/gpt"),
            open(hub.hf_hub_download("me/gpt", "model.pt")).read(),
        ]
    """
    variables = {"HF_ENDPOINT": server.url, "HF_TOKEN": "hf_test", "HF_HUB_DISABLE_TELEMETRY": "1"}
    answers = ["user/gpt", "dataset", "me/gpt", "me/gpt", "me/gpt", "step 5", None, None, None, "weights"]
    assert run(script, **variables) == [answers, ["pushes to the hub"]]
    assert server.writes == []

    run("import huggingface_hub; huggingface_hub.delete_repo('me/gpt')", switched_off=False, **variables)
    assert server.writes == ["DELETE /api/repos/delete"]


def test_a_remote_file_system_can_be_read_and_not_changed(run, server):
    pytest.importorskip("aiohttp")
    script = """
        import fsspec
        url = os.environ["URL"] + "/model.pt"
        store = fsspec.filesystem("http")
        result = [store.cat_file(url).decode(), fsspec.open(url).open().read().decode()]
        store.makedirs(url)
        for change in [
            lambda: store.pipe(url, b"new"),
            lambda: store.put(os.devnull, url),
            lambda: store.open(url, mode="ab"),
            lambda: store.rm(url),
            lambda: store.rename(url, url + ".old"),
            lambda: fsspec.open(url, "w").open(),
            lambda: fsspec.filesystem("dir", path=os.environ["URL"], fs=store).pipe_file("model.pt", b"new"),
        ]:
            try:
                change()
            except PermissionError as error:
                result.append("--allow-writes" in str(error))
    """
    assert run(script, URL=server.url) == [["weights", "weights", *[True] * 7], ["writes to object stores"]]
    assert server.writes == []

    run("import fsspec; fsspec.filesystem('http').pipe(os.environ['URL'], b'new')", switched_off=False, URL=server.url)
    assert server.writes == ["PUT /"]


def test_file_systems_on_this_machine_can_be_written(run):
    script = """
        import fsspec
        result = []
        for url in ["plain", "memory://kept", "simplecache::memory://cached", "dir://inner::memory://folder"]:
            with fsspec.open(url, "w") as file:
                file.write("new")
            with fsspec.open(url, "r") as file:
                result.append(file.read())
    """
    assert run(script) == [["new"] * 4, []]


def test_s3_calls_only_read_and_other_services_are_left_alone(run):
    botocore = """
        from types import SimpleNamespace
        class BaseClient:
            def __init__(self, name): self.meta = SimpleNamespace(service_model=SimpleNamespace(service_name=name))
            def _make_api_call(self, operation_name, api_params): return operation_name
    """
    script = """
        from botocore.client import BaseClient
        result = [BaseClient("sts")._make_api_call("AssumeRole", {})]
        for name in ["GetObject", "ListObjectsV2", "PutObject", "DeleteObjects", "CreateMultipartUpload"]:
            try:
                result.append(BaseClient("s3")._make_api_call(name, {}))
            except PermissionError as error:
                result.append("--allow-writes" in str(error))
    """
    answers = ["AssumeRole", "GetObject", "ListObjectsV2", True, True, True]
    assert run(script, {"botocore": "", "botocore.client": botocore}) == [answers, ["writes to object stores"]]
