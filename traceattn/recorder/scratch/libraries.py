"""Hands the view's paths to the libraries that open files in native code, where `file_calls` does not see them."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from traceattn.recorder.importing import after_import
from traceattn.recorder.scratch.file_calls import LARGE_FILE_BYTES, FileCalls
from traceattn.recorder.scratch.layout import Layout

# read: a file or a folder. replace: its content is not needed. update: it is. fill: a folder to write into.
Use = Literal["read", "replace", "update", "fill"]
Arguments = dict[int | str, Any]  # by position or by keyword, as they were passed

# A script that names one of these itself gets it in the store, where the compilers' own programs can write.
COMPILE_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


def _by_mode(position: int, default: str) -> Callable[[Arguments], Use]:
    def use(arguments: Arguments) -> Use:
        mode = arguments.get(position, arguments.get("mode", default))
        return "read" if mode in ("r", "rb") else "replace" if mode in ("w", "wb") else "update"

    return use


class PathArgument(NamedTuple):
    module: str
    function: str  # with its class, if it has one
    position: int
    keyword: str
    use: Use | Callable[[Arguments], Use]


PATH_ARGUMENTS = (
    PathArgument("torch.serialization", "save", 1, "f", "replace"),
    PathArgument("torch.serialization", "load", 0, "f", "read"),
    PathArgument("torch.jit._serialization", "save", 1, "f", "replace"),
    PathArgument("torch.jit._serialization", "load", 0, "f", "read"),
    PathArgument("torch.jit._script", "RecursiveScriptModule.save", 1, "f", "replace"),
    PathArgument("torch.distributed", "FileStore.__init__", 1, "file_name", "update"),
    PathArgument("safetensors", "serialize_file", 1, "filename", "replace"),
    PathArgument("safetensors", "safe_open", 0, "filename", "read"),
    PathArgument("tokenizers", "Tokenizer.save", 1, "path", "replace"),
    PathArgument("tokenizers", "Tokenizer.from_file", 0, "path", "read"),
    PathArgument("tensorboard.summary.writer.event_file_writer", "EventFileWriter.__init__", 1, "logdir", "fill"),
    PathArgument("h5py", "File.__init__", 1, "name", _by_mode(2, "r")),
    PathArgument("pyarrow", "OSFile", 0, "path", _by_mode(1, "r")),
    PathArgument("pyarrow", "memory_map", 0, "path", _by_mode(1, "r")),
    PathArgument("pyarrow", "input_stream", 0, "source", "read"),
    PathArgument("pyarrow", "output_stream", 0, "source", "replace"),
    PathArgument("pyarrow.ipc", "RecordBatchFileWriter.__init__", 1, "sink", "replace"),
    PathArgument("pyarrow.ipc", "RecordBatchStreamWriter.__init__", 1, "sink", "replace"),
    PathArgument("pyarrow.ipc", "RecordBatchFileReader.__init__", 1, "source", "read"),
    PathArgument("pyarrow.ipc", "RecordBatchStreamReader.__init__", 1, "source", "read"),
    PathArgument("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", "replace"),
    PathArgument("pyarrow.parquet", "ParquetFile.__init__", 1, "source", "read"),
    PathArgument("pyarrow.parquet", "ParquetDataset.__init__", 1, "path_or_paths", "read"),
    PathArgument("pyarrow.feather", "write_feather", 1, "dest", "replace"),
    PathArgument("pyarrow.feather", "read_table", 0, "source", "read"),
    PathArgument("pyarrow.csv", "write_csv", 1, "output_file", "replace"),
    PathArgument("pyarrow.csv", "read_csv", 0, "input_file", "read"),
    PathArgument("pyarrow.dataset", "write_dataset", 1, "base_dir", "fill"),
    PathArgument("pyarrow.dataset", "dataset", 0, "source", "read"),
)


def redirect_libraries(calls: FileCalls, layout: Layout) -> None:
    paths = NativePaths(calls, layout)
    for row in PATH_ARGUMENTS:
        after_import(row.module, functools.partial(_wrap, row.module, row.function, paths.translator(row)))
    for module in ("sqlite3.dbapi2", "sqlite3"):
        after_import(module, functools.partial(_wrap, module, "connect", paths.translate_database))
    after_import("numpy", functools.partial(_wrap, "numpy", "memmap.__new__", paths.map_without_copying))
    after_import("subprocess", functools.partial(_wrap, "subprocess", "Popen.__init__", paths.translate_cwd))
    _wrap("os", "_Environ.__setitem__", paths.translate_compile_cache)


def _wrap(module: str, function: str, change: Callable[[Arguments], None]) -> None:
    """Let `change` edit the arguments of each call. A version of the library without that function is left alone."""
    class_name, _, name = function.rpartition(".")
    owner: Any = getattr(sys.modules[module], class_name, None) if class_name else sys.modules[module]
    if (real := getattr(owner, name, None)) is None or owner is None or hasattr(real, "_traceattn_redirects"):
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        change(arguments)
        positional = [arguments.pop(position) for position in range(len(args))]
        return real(*positional, **arguments)

    if isinstance(real, type):  # It stays good for isinstance.
        methods = {
            "__call__": lambda _, *args, **kwargs: call(*args, **kwargs),
            "__instancecheck__": lambda _, value: isinstance(value, real),
        }
        setattr(owner, name, type("Redirected", (type,), methods)(name, (), {"__module__": module}))
    else:
        vars(functools.update_wrapper(call, real))["_traceattn_redirects"] = True
        setattr(owner, name, call)


def _key_of(arguments: Arguments, position: int, keyword: str) -> int | str | None:
    """Of an argument that is a local path."""
    key = position if position in arguments else keyword
    value = arguments.get(key)
    return key if isinstance(value, str | bytes | os.PathLike) and "://" not in os.fsdecode(value) else None


class NativePaths:
    def __init__(self, calls: FileCalls, layout: Layout) -> None:
        self._calls, self._view, self._layout = calls, calls.view, layout

    def actual(self, path: Any, use: Use) -> Any:
        seen = self._calls.absolute(path)
        entry = self._view.find(seen)
        if use == "fill":
            os.makedirs(seen, exist_ok=True)
        if entry.kind == "direct" and entry.actual == os.path.normpath(seen):
            return path
        if use == "read":
            return self._as_one_folder(seen) if self._view.is_merged(entry) else self._calls.to_read(path)
        return self._view.to_write(seen, os.O_CREAT | (os.O_TRUNC if use == "replace" else 0))

    def translator(self, row: PathArgument) -> Callable[[Arguments], None]:
        def translate(arguments: Arguments) -> None:
            key = _key_of(arguments, row.position, row.keyword)
            if key is not None and arguments.get("filesystem") is None and arguments.get("driver") != "core":
                arguments[key] = self.actual(arguments[key], row.use(arguments) if callable(row.use) else row.use)

        return translate

    def translate_database(self, arguments: Arguments) -> None:
        from urllib.parse import quote, unquote

        key = 0 if 0 in arguments else "database"
        path, query = os.fsdecode(arguments.get(key, "")), ""
        if arguments.get("uri") and path.startswith("file:"):
            path, _, query = path.removeprefix("file:").removeprefix("//").partition("?")
            path = unquote(path)
        if path in ("", ":memory:") or "mode=memory" in query:
            return
        log = f"{path}-wal"
        # SQLite opens for writing even to read, which would copy the whole of a dataset.
        if self._is_large_and_the_users(path):
            query = "mode=ro"
        if "mode=ro" in query.split("&") and not os.path.exists(log):
            path = self.actual(path, "read")
            if self._view.is_the_users(os.path.abspath(path)):
                query += "&immutable=1"  # or it may make a log beside the file
        else:
            for observer in (log, f"{path}-journal"):
                if os.path.exists(observer):
                    self.actual(observer, "update")
            path = self.actual(path, "update")
        arguments[key], arguments["uri"] = f"file:{quote(os.fsencode(path))}?{query}", True

    def map_without_copying(self, arguments: Arguments) -> None:
        """numpy maps for writing unless told otherwise, which would copy the whole of a dataset."""
        key = _key_of(arguments, 1, "filename")
        has_mode = 3 in arguments or "mode" in arguments
        if key is not None and not has_mode and self._is_large_and_the_users(arguments[key]):
            arguments["mode"] = "c"

    def translate_cwd(self, arguments: Arguments) -> None:
        if arguments.get("cwd") is not None:
            arguments["cwd"] = self._calls.to_read(arguments["cwd"])

    def translate_compile_cache(self, arguments: Arguments) -> None:
        if arguments[1] in COMPILE_CACHE_VARIABLES and arguments[2]:
            arguments[2] = self.actual(arguments[2], "fill")

    def _is_large_and_the_users(self, path: Any) -> bool:
        if not os.path.isfile(path):
            return False
        status = os.stat(path)
        is_the_users = status.st_mtime < os.stat(self._layout.open_folder).st_mtime
        return is_the_users and status.st_size >= LARGE_FILE_BYTES

    def _as_one_folder(self, seen: str) -> str:
        """Native code cannot merge a folder's two parts, so it gets a folder of links to their entries."""
        links = f"{self._layout.temporary}/{os.urandom(6).hex()}"
        os.mkdir(links)
        for name, actual in self._view.entries(seen).items():
            is_merged = self._view.is_merged(self._view.find(f"{seen}/{name}", follow=False))
            os.symlink(self._as_one_folder(f"{seen}/{name}") if is_merged else actual, f"{links}/{name}")
        return links
