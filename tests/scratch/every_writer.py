"""Saves a number with each library that opens files natively, over an older file and as a new one, and reloads it."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet
import safetensors.torch
import tokenizers
import torch
import torch.distributed.checkpoint as dcp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

number, folder = int(sys.argv[1]), Path(sys.argv[2])
tensor, table = torch.tensor([number]), pa.table({"x": [number]})


def with_torch(path):
    torch.save(tensor, path)
    return torch.load(path, mmap=True).item()


def with_torchscript(path):
    torch.jit.script(torch.nn.Linear(number, 1)).save(path)
    return torch.jit.load(path).weight.shape[1]


def with_safetensors(path):
    safetensors.torch.save_file({"x": tensor}, path)
    return safetensors.torch.load_file(path)["x"].item()


def with_distributed_checkpoint(path):
    dcp.save({"x": tensor}, checkpoint_id=path)
    dcp.load(state := {"x": torch.tensor([0])}, checkpoint_id=path)
    return state["x"].item()


def with_file_store(path):
    (store := torch.distributed.FileStore(path, 2)).set("x", str(number))
    return int(store.get("x"))


def with_tokenizers(path):
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"x": number}, "x")).save(path)
    return tokenizers.Tokenizer.from_file(path).token_to_id("x")


def with_tensorboard(path):
    with SummaryWriter(path) as writer:
        writer.add_scalar("x", number, number)
    return max(event.value for event in EventAccumulator(path).Reload().Scalars("x"))


def with_sqlite(path):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("create table if not exists t (x)")
        database.execute("insert into t values (?)", [number])
    with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as database:
        return [x for (x,) in database.execute("select x from t")]


def with_h5py(path):
    with h5py.File(path, "a") as file:
        file[str(number)] = number
    with h5py.File(path) as file:
        return list(map(int, file))


def with_parquet(path):
    pyarrow.parquet.write_table(table, path)
    return pyarrow.parquet.read_table(path)["x"][0].as_py()


def with_arrow_dataset(path):
    options = {"basename_template": f"{number}-{{i}}.parquet", "existing_data_behavior": "overwrite_or_ignore"}
    pyarrow.dataset.write_dataset(table, path, format="parquet", **options)
    return sorted(pyarrow.dataset.dataset(path).to_table()["x"].to_pylist())


def with_arrow_file(path):
    with pa.OSFile(path, "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
        assert isinstance(sink, pa.OSFile)
        writer.write_table(table)
    return pa.ipc.open_file(pa.memory_map(path)).read_all()["x"][0].as_py()


def with_feather(path):
    pyarrow.feather.write_feather(table, path)
    return pyarrow.feather.read_table(path)["x"][0].as_py()


def with_arrow_csv(path):
    pyarrow.csv.write_csv(table, path)
    return pyarrow.csv.read_csv(path)["x"][0].as_py()


def with_numpy(path):
    np.array([number]).tofile(path)
    return int(np.memmap(path, np.int64)[0])


def with_child_python(path):
    subprocess.run([sys.executable, "-c", f"open({path!r}, 'w').write('{number}')"], check=True)
    return int(Path(path).read_text())


def with_loader_worker(path):
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: torch.save(tensor, path) or tensor)
    assert list(loader) == [tensor]
    return torch.load(path).item()


writers = {name: function for name, function in globals().items() if name.startswith("with_")}
folder.mkdir(exist_ok=True)
os.chdir(folder)
results = {name: write(name) for name, write in writers.items()}
Path(f"new{number}").mkdir()
results |= {f"new {name}": write(f"new{number}/{name}") for name, write in writers.items()}
print(json.dumps(results))
