"""Keeps a script from changing what its user has on servers: trackers' runs, hub repositories and object stores.

Every Python process of the script imports this as it starts, so slow imports are made where they are used.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from traceattn.recorder.importing import after_import

# Runs in the place of a library's function. Its first argument is that function, and the rest are the call's own.
Replacement = Callable[..., Any]
Note = Callable[[str], None]

_HUB = "pushes to the hub"
_STORES = "writes to object stores"

# HfApi has about a hundred methods that change something, and adds more with each release. Their names start like this.
_HUB_CHANGES = (
    "add_", "batch_", "copy_", "create_", "delete_", "duplicate_", "merge_", "move_", "permanently_",
    "preupload_", "super_squash_", "update_", "upload_",
)  # fmt: skip
_HUB_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_files", "delete_folder")
_S3_READS = ("Get", "Head", "List", "Select", "CreateSession")
# These fsspec file systems are on this machine, or pass their writes to another file system, which has its own guard.
_LOCAL_PROTOCOLS = {"file", "local", "memory", "dir", "zip", "tar", "blockcache", "filecache", "simplecache", "generic"}
_FSSPEC_CHANGES = (
    "pipe", "pipe_file", "put", "put_file", "copy", "cp_file", "mv", "mv_file", "merge", "touch",
    "rm", "rm_file", "rmdir", "chmod", "setxattr", "setxattrs",
)  # fmt: skip


def tracker_environment(folder: str) -> dict[str, str]:
    """The variables that take each tracker off its server. What it would have sent goes into `folder`."""
    return {
        # Offline, `wandb.log` still reads each tensor and so waits for the GPU, as in the real training.
        "WANDB_MODE": "disabled" if os.environ.get("WANDB_MODE") == "disabled" else "offline",
        "WANDB_SILENT": "true",  # or it would say how to upload a folder that is about to be removed
        "WANDB_DIR": folder,
        "WANDB_DATA_DIR": f"{folder}/wandb-data",
        "MLFLOW_TRACKING_URI": f"{folder}/mlflow",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": f"{folder}/comet",
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
    }


def switch_off_remotes(folder: str, note: Note) -> None:
    """Patch each library once it is imported, so that the script's own arguments cannot switch it back on.

    `note` gets the name of whatever the script used and was held back, once in each process.
    """
    note = functools.cache(note)
    for label, module, path, replacement in _switches(folder):
        after_import(module, functools.partial(_replace, module, path, _noting(note, label, replacement)))
    after_import("huggingface_hub.hf_api", functools.partial(_drop_hub_changes, note))
    for module, path, guard in [
        ("fsspec.spec", "_Cached.__call__", _guarded_file_system),
        ("botocore.client", "BaseClient._make_api_call", _guarded_aws_call),
        ("aiobotocore.client", "AioBaseClient._make_api_call", _guarded_aws_call),
    ]:
        after_import(module, functools.partial(_replace, module, path, functools.partial(guard, note)))


def _switches(folder: str) -> list[tuple[str, str, str, Replacement]]:
    """Rows of: the name for the user, a module, a function in it, and what runs in that function's place."""
    mlflow_store = functools.partial(_mlflow_store, folder)
    mlflow_files = "mlflow.store.tracking.file_store"
    return [
        ("wandb", "wandb", "init", functools.partial(_wandb_init, folder)),
        ("wandb", "wandb.sdk.wandb_run", "Run.use_artifact", _wandb_read_artifact),
        ("wandb", "wandb.sdk.wandb_run", "Run.link_artifact", _dropped),
        ("wandb", "wandb", "Artifact.wait", lambda _, artifact, *args, **kwargs: artifact),
        # These ignore the mode. An agent would use up the trials of a real sweep.
        ("wandb", "wandb", "Artifact.delete", _dropped),
        ("wandb", "wandb.apis.public", "Run.delete", _dropped),
        ("wandb", "wandb.apis.public", "Run.update", _dropped),
        ("wandb", "wandb", "sweep", lambda *args, **kwargs: _refuse("starting a wandb sweep")),
        ("wandb", "wandb", "agent", lambda *args, **kwargs: _refuse("running a wandb sweep")),
        ("MLflow", "mlflow.tracking._tracking_service.registry", "TrackingStoreRegistry.get_store", mlflow_store),
        ("MLflow", "mlflow.tracking._model_registry.registry", "ModelRegistryStoreRegistry.get_store", mlflow_store),
        ("MLflow", mlflow_files, "FileStore.create_experiment", _forcing(artifact_location=None)),
        ("MLflow", mlflow_files, "FileStore.get_experiment", _mlflow_any_experiment),
        ("MLflow", mlflow_files, "FileStore._find_run_root", _mlflow_any_run),
        ("Comet", "comet_ml", "start", _forcing(online=False)),
        ("Comet", "comet_ml", "Experiment.__init__", _forcing(disabled=True)),
        ("Neptune", "neptune", "Run.__init__", _neptune_in_memory(with_id=None)),
        ("Neptune", "neptune", "ModelVersion.__init__", _neptune_in_memory(with_id=None, model="OFFLINE-MODEL")),
        ("Neptune", "neptune", "Model.__init__", _neptune_in_memory(with_id=None, key="MODEL")),
        ("Neptune", "neptune", "Project.__init__", _neptune_in_memory()),
        ("ClearML", "clearml", "Task.init", _clearml_init),
        ("ClearML", "clearml", "Task.set_offline", _forcing(offline_mode=True)),
        # Trainer calls these at each checkpoint, and they crash when ClearML is offline.
        ("ClearML", "clearml", "OutputModel.update_weights_package", _dropped),
        ("ClearML", "clearml", "Model.remove", _dropped),
        ("ClearML", "clearml.config", "get_offline_dir", functools.partial(_clearml_folder, folder)),
        # These read the repository that they have just created, which now does not exist.
        (_HUB, "transformers.utils.hub", "create_and_tag_model_card", _empty_model_card),
        (_HUB, "datasets", "Dataset.push_to_hub", _dropped),
        (_HUB, "datasets", "DatasetDict.push_to_hub", _dropped),
    ]


def _replace(module: str, path: str, replacement: Replacement) -> None:
    """Put `replacement` in the place of a function or a `Class.method`, if this version of the library has it."""
    class_name, _, name = path.rpartition(".")
    owner = getattr(sys.modules[module], class_name, None) if class_name else sys.modules[module]
    found = getattr(owner, name, None)
    if owner is None or found is None:
        return
    original = getattr(found, "__func__", found) if class_name else found

    @functools.wraps(original)
    def replaced(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, replaced if original is found else classmethod(replaced))


def _noting(note: Note, label: str, replacement: Replacement) -> Replacement:
    def noted(*args: Any, **kwargs: Any) -> Any:
        note(label)
        return replacement(*args, **kwargs)

    return noted


def _forcing(**forced: object) -> Replacement:
    """Make the call with these arguments, whether the script gave others by name or by position."""

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        import inspect

        by_position = list(inspect.signature(original).parameters)[: len(args)]
        by_name = {name: value for name, value in forced.items() if name not in by_position}
        values = [forced.get(name, value) for name, value in zip(by_position, args, strict=False)]
        return original(*values, *args[len(values) :], **kwargs | by_name)

    return call


def _dropped(*args: Any, **kwargs: Any) -> None:
    return None


def _refuse(what: str) -> NoReturn:
    raise PermissionError(f"traceattn keeps this script from {what}. Run it with --allow-writes to allow that.")


def _wandb_init(folder: str, init: Any, /, *args: Any, **kwargs: Any) -> Any:
    settings = kwargs.get("settings")
    mode_in_settings = settings.get("mode") if isinstance(settings, dict) else getattr(settings, "mode", None)
    disabled = "disabled" in (kwargs.get("mode") or os.environ.get("WANDB_MODE"), mode_in_settings)
    run = _forcing(mode="disabled" if disabled else "offline", dir=folder)(init, *args, **kwargs)
    # The server would have named the run, and scripts build paths from that name.
    if not run.name:
        run.name = run.id
    return run


def _wandb_read_artifact(_: Any, run: Any, artifact_or_name: Any, type: Any = None, *args: Any, **kwargs: Any) -> Any:
    """An offline run refuses to use an artifact. The public API reads it and records no use."""
    if not isinstance(artifact_or_name, str):
        return artifact_or_name
    defaults = {name: getattr(run, name) for name in ("entity", "project") if getattr(run, name)}
    return sys.modules["wandb"].Api(overrides=defaults).artifact(artifact_or_name, type=type)


def _mlflow_store(folder: str, get_store: Any, registry: Any, /, *args: Any, **kwargs: Any) -> Any:
    """MLflow has no off switch, but it can keep runs in a folder. Ranks that shared one would race to create it."""
    return get_store(registry, f"{folder}/mlflow/{os.getpid()}")


def _mlflow_any_experiment(get_experiment: Any, store: Any, experiment_id: str | None) -> Any:
    """The store starts empty, so an experiment that the script names by its id is created under that id."""
    if experiment_id is not None and not store._has_experiment(str(experiment_id)):
        store._create_experiment_with_id(f"experiment {experiment_id}", str(experiment_id), None, None)
    return get_experiment(store, experiment_id)


def _mlflow_any_run(find_run: Any, store: Any, run_id: str, *args: Any, **kwargs: Any) -> Any:
    """A run that the script resumes is created too. The store picks the ids of new runs, so it is renamed."""
    found = find_run(store, run_id, *args, **kwargs)
    if any(found):
        return found
    from pathlib import Path

    experiment_id = getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_experiment_id", None)
    new_id = store.create_run(experiment_id, "", 0, [], None).info.run_id
    _, run_folder = find_run(store, new_id)
    description = Path(run_folder, "meta.yaml")
    # The id is quoted where it stands alone, or YAML would read one of only digits as a number.
    description.write_text(description.read_text().replace(f": {new_id}", f": '{run_id}'").replace(new_id, run_id))
    Path(run_folder).rename(Path(run_folder).with_name(run_id))
    return find_run(store, run_id, *args, **kwargs)


def _neptune_in_memory(**forced: object) -> Replacement:
    """The debug mode keeps values in memory. Unlike the offline mode, it lets the script read them back."""

    def create(init: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("mode") == "read-only":
            return init(*args, **kwargs)
        return _forcing(mode="debug", **forced)(init, *args, **kwargs)

    return create


def _clearml_init(init: Any, task_class: Any, /, *args: Any, **kwargs: Any) -> Any:
    task_class.set_offline(True)
    return init(task_class, *args, **kwargs)


def _clearml_folder(folder: str, get_offline_dir: Any, task_id: str | None = None) -> Any:
    """Offline tasks would pile up in ClearML's cache, which has to stay where it is for the sake of downloads."""
    path_class = type(get_offline_dir())
    return path_class(folder, "clearml", task_id or "")


def _empty_model_card(*args: Any, **kwargs: Any) -> Any:
    return sys.modules["huggingface_hub"].ModelCard("---\n{}\n---\n")


def _drop_hub_changes(note: Note) -> None:
    hub = sys.modules["huggingface_hub.hf_api"]
    for name in dir(getattr(hub, "HfApi", None)):
        if name.startswith(_HUB_CHANGES):
            _replace(hub.__name__, f"HfApi.{name}", _noting(note, _HUB, functools.partial(_hub_answer, hub, name)))
            # The module's functions are methods of one HfApi, which were bound before the class was patched.
            if shared_api := getattr(getattr(hub, name, None), "__self__", None):
                setattr(hub, name, getattr(shared_api, name))


def _hub_answer(hub: Any, name: str, _: Any, api: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What the hub would have answered, as far as callers go on to use it."""
    answer = None
    if name == "create_repo" or name in _HUB_COMMITS:
        repo_id = kwargs.get("repo_id") or args[1 if name in ("delete_file", "delete_folder") else 0]
        if "/" not in repo_id:
            repo_id = f"user/{repo_id}"  # the hub would have put the user's name there
        kind = kwargs.get("repo_type") or "model"
        url = f"{hub.constants.ENDPOINT}/{'' if kind == 'model' else f'{kind}s/'}{repo_id}"
        if name == "create_repo":
            return hub.RepoUrl(url)
        oid = "0" * 40
        message = kwargs.get("commit_message") or ""
        answer = hub.CommitInfo(
            commit_url=f"{url}/commit/{oid}", commit_message=message, commit_description="", oid=oid
        )
    return api.run_as_future(lambda: answer) if kwargs.get("run_as_future") else answer


def _guarded_file_system(note: Note, create: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Every fsspec file system comes from this call, and from a cache when it was asked for before."""
    store = create(*args, **kwargs)
    protocols = [store.protocol] if isinstance(store.protocol, str) else list(store.protocol)
    if _LOCAL_PROTOCOLS.intersection(protocols) or "_traceattn_guarded" in vars(store):
        return store

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        note(_STORES)
        _refuse(f"changing files under {protocols[0]}://")

    def open_to_read(open_file: Any, path: str, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        return refuse() if set(mode) & set("wax+") else open_file(path, mode, *args, **kwargs)

    # A method whose name starts with an underscore is the asynchronous form.
    guards: dict[str, Replacement] = {prefix + name: refuse for name in _FSSPEC_CHANGES for prefix in ("", "_")}
    # Scripts make their checkpoint folder at the start, and may be stopped before they save anything in it.
    guards |= {"mkdir": _dropped, "makedirs": _dropped, "_mkdir": refuse, "_makedirs": refuse}
    for name in ("open", "_open", "open_async"):
        guards[name] = functools.partial(open_to_read, getattr(store, name, None))
    vars(store).update({name: guard for name, guard in guards.items() if hasattr(store, name)}, _traceattn_guarded=True)
    return store


def _guarded_aws_call(note: Note, call: Any, client: Any, operation_name: str, *args: Any, **kwargs: Any) -> Any:
    if client.meta.service_model.service_name == "s3" and not operation_name.startswith(_S3_READS):
        note(_STORES)
        _refuse(f"changing files in S3 ({operation_name})")
    return call(client, operation_name, *args, **kwargs)
