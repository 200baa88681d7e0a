"""Writes a trace of torch.profiler as Nsight Systems would have exported the same run under emit_nvtx."""

import json
import re
import sqlite3
from contextlib import closing

SECRET = "hunter2-not-a-real-password"
WORK = "start, end, deviceId, streamId, correlationId, globalPid"
TABLES = {
    "StringIds": "id INTEGER PRIMARY KEY, value",
    "CUPTI_ACTIVITY_KIND_KERNEL": f"{WORK}, demangledName, gridX, gridY, gridZ, blockX, blockY, blockZ",
    "CUPTI_ACTIVITY_KIND_MEMCPY": f"{WORK}, bytes, copyKind, srcKind, dstKind",
    "CUPTI_ACTIVITY_KIND_MEMSET": f"{WORK}, bytes",
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": WORK,
    "CUPTI_ACTIVITY_KIND_RUNTIME": "start, end, globalTid, correlationId, nameId",
    "NVTX_EVENTS": "start, end, eventType, globalTid, text, textId",
    "TARGET_INFO_GPU": "id, name, totalMemory, computeMajor, computeMinor",
    "TARGET_INFO_CUDA_DEVICE": "gpuId, cudaId, pid",
    "META_DATA_EXPORT": "name, value",
    "META_DATA_CAPTURE": "name, value",
    "TARGET_INFO_SYSTEM_ENV": "name, value",
}
COPY_KINDS = {"HtoD": 1, "DtoH": 2, "DtoD": 8, "PtoP": 10}
MEMORY_KINDS = {"Pageable": 0, "Pinned": 1, "Device": 2}


def write_export(path, *processes, shapes=True, ranges=True):
    """Each process is a parsed Chrome trace. All count their correlation ids alike, as real ones do."""
    rows, strings = {table: [] for table in TABLES}, {f"the program printed {SECRET}": 0}
    spans = [[one for one in trace["traceEvents"] if one["ph"] == "X"] for trace in processes]
    origin_us = int(min(one["ts"] for own in spans for one in own)) - 1000
    for number, (trace, own) in enumerate(zip(processes, spans, strict=True)):
        for op_id, event in enumerate(own, 1):
            start_ns = round((event["ts"] - origin_us) * 1000)
            times = (start_ns, start_ns + round(event["dur"] * 1000))
            table, row = _row(event, (1 << 48) + (100 + number << 24), op_id, strings, shapes)
            if table and (ranges or table != "NVTX_EVENTS"):
                rows[table].append((*times, *row))
        for gpu in trace.get("deviceProperties", []):
            traits = (gpu["name"], gpu.get("totalGlobalMem"), gpu["computeMajor"], gpu["computeMinor"])
            rows["TARGET_INFO_GPU"].append((gpu["id"] + 4, *traits))
            rows["TARGET_INFO_CUDA_DEVICE"].append((gpu["id"] + 4, gpu["id"], 100 + number))
    rows["StringIds"] = [(number, text) for text, number in strings.items()]
    rows["META_DATA_EXPORT"] = [("EXPORT_PRODUCT_VERSION", "2025.3.1.90"), ("EXPORT_HOST", "gpubox-seven")]
    rows["META_DATA_CAPTURE"] = [("PROCESS_0:ARGUMENT_0", SECRET), ("PROCESS_0:WORKING_DIR", f"/srv/{SECRET}")]
    rows["TARGET_INFO_SYSTEM_ENV"] = [("DeviceEnvironment", f"DB={SECRET}")]
    with closing(sqlite3.connect(path)) as database, database:
        for table, own in rows.items():
            if own:  # nsys leaves out the tables that would be empty
                database.execute(f"CREATE TABLE {table} ({TABLES[table]})")
                database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(own[0]))})", own)
    return path


def _row(event, process, op_id, strings, shapes):
    category, name, args = event.get("cat"), event["name"], event.get("args", {})
    work = (event["pid"], event["tid"], args.get("correlation"), process)
    if category == "kernel" and name == "whole graph":
        return "CUPTI_ACTIVITY_KIND_GRAPH_TRACE", work
    if category == "kernel":
        name_id = strings.setdefault(_with_casts(name), len(strings))
        return "CUPTI_ACTIVITY_KIND_KERNEL", (*work, name_id, *args.get("grid", [1] * 3), *args.get("block", [1] * 3))
    if category == "gpu_memcpy":
        direction, *ends = re.fullmatch(r"Memcpy (\w+) \((\w+) -> (\w+)\)", name).groups()
        return "CUPTI_ACTIVITY_KIND_MEMCPY", (
            *work,
            args.get("bytes"),
            COPY_KINDS[direction],
            *map(MEMORY_KINDS.get, ends),
        )
    if category == "gpu_memset":
        return "CUPTI_ACTIVITY_KIND_MEMSET", (*work, args.get("bytes"))
    if category not in ("cuda_runtime", "cuda_driver", "cpu_op", "user_annotation"):
        return None, None
    thread = process + event["tid"] % (1 << 24)
    if category.startswith("cuda"):
        return "CUPTI_ACTIVITY_KIND_RUNTIME", (
            thread,
            args["correlation"],
            strings.setdefault(f"{name}_v7000", len(strings)),
        )
    if name.startswith("ProfilerStep#"):  # as the user's own range, under a registered string
        return "NVTX_EVENTS", (
            59,
            thread,
            None,
            strings.setdefault(name.replace("ProfilerStep#", "iteration "), len(strings)),
        )
    label = name + (f", seq = {args['Sequence number']}" if "Sequence number" in args else "") + f", op_id = {op_id}"
    if shapes and (dims := args.get("Input Dims")):
        sizes = [size for one in dims for size in (one if one and isinstance(one[0], list) else [one])]
        label += f", sizes = {json.dumps(sizes)}, input_op_ids = [{', '.join(['(0,-1)'] * len(sizes))}]"
    return "NVTX_EVENTS", (59, thread, label, None)


def _with_casts(name):
    name = re.sub(r"(?<=[< ])\d+(?=[,>])", r"(int)\g<0>", name).replace("(anonymous namespace)", "<unnamed>")
    return re.sub(r"(?<=[< ])(true|false)(?=[,>])", lambda flag: f"(bool){int(flag[0] == 'true')}", name)
