"""Tiny traces whose figures can be worked out on paper. All times are microseconds."""

import json
import tempfile
from pathlib import Path

import traceattn

ORIGIN_US = 1_700_000_000_000
HOST, MAIN_THREAD, BACKWARD_THREAD = 4242, 1, 2
H100 = {"id": 0, "name": "NVIDIA H100 80GB HBM3", "computeMajor": 9, "computeMinor": 0}
BF16, FP32 = "c10::BFloat16", "float"

FLASH_FORWARD = "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64, 128, 128, 4>>(Flash_fwd_params)"
FLASH_BACKWARD = "void pytorch_flash::flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel<Flash_bwd_kernel_traits<64>>(P)"
CUDNN_FORWARD = "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7"
GEMM = "nvjet_tst_128x256_64x4_2x1_v_bz_TNT"
POINTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::GeluCUDAKernelImpl>(int)"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


class Paper:
    def __init__(self, *, process=HOST, device=0, **top_level):
        self.events = []
        self.top_level = {"schemaVersion": 1, "deviceProperties": [H100 | {"id": device}], **top_level}
        self._process, self._device = process, device
        self._correlation = 1000 * (device + 1)
        self._steps = 0

    def span(self, category, name, start, duration, thread=MAIN_THREAD, **args):
        on_device = category in ("kernel", "gpu_memcpy", "gpu_memset")
        place = {"pid": self._device if on_device else self._process, "tid": thread}
        times = {"ts": ORIGIN_US + start, "dur": duration}
        self.events.append({"ph": "X", "cat": category, "name": name, **place, **times, "args": args})
        return self

    def step(self, start, duration):
        self._steps += 1
        return self.range(f"ProfilerStep#{self._steps}", start, duration)

    def range(self, name, start, duration):
        return self.span("user_annotation", name, start, duration)

    def op(self, name, start, duration, *inputs, dtype=BF16, sequence=None, thread=MAIN_THREAD, forward_thread=0):
        """Each input is a tensor's shape as a list, a scalar, or None."""
        args = {} if sequence is None else {"Sequence number": sequence, "Fwd thread id": forward_thread}
        if inputs:
            args["Input Dims"] = [one if isinstance(one, list) else [] for one in inputs]
            args["Input type"] = [dtype if isinstance(one, list) else "Scalar" for one in inputs]
            args["Concrete Inputs"] = ["" if isinstance(one, list | None) else str(one) for one in inputs]
        return self.span("cpu_op", name, start, duration, thread, **args)

    def node(self, name, start, duration, sequence):
        """An autograd node, created by the forward op with the same sequence number."""
        link = {"sequence": sequence, "thread": BACKWARD_THREAD, "forward_thread": 1}
        self.op(f"autograd::engine::evaluate_function: {name}", start, duration, **link)
        return self.op(name, start + 0.5, duration - 1, **link)

    def call(self, name, start, duration, thread=MAIN_THREAD):
        self._correlation += 1
        return self.span("cuda_runtime", name, start, duration, thread, correlation=self._correlation)

    def work(self, name, start, duration, stream=7):
        """Device work for the latest call."""
        category = "gpu_memcpy" if name.startswith("Memcpy") else "kernel"
        return self.span(category, name, start, duration, stream, correlation=self._correlation)

    def launch(self, name, at, start, duration, *, stream=7, thread=MAIN_THREAD):
        call = "cudaMemcpyAsync" if name.startswith("Memcpy") else "cudaLaunchKernel"
        return self.call(call, at, 2, thread).work(name, start, duration, stream)

    def sdpa(self, at, start, duration, shape=(2, 4, 128, 64), *, kernel=FLASH_FORWARD, causal=False, **options):
        """One forward call, which takes the host 8 µs."""
        self.op("aten::scaled_dot_product_attention", at, 8, *[list(shape)] * 3, None, 0.0, causal, **options)
        return self.launch(kernel, at + 4, start, duration)

    def item(self, at, until):
        """`.item()`, held up until the queue is empty and its copy of 1 µs has ended at `until`."""
        self.op("aten::item", at, until - at + 2)
        self.call("cudaMemcpyAsync", at + 1, 1).work("Memcpy DtoH (Device -> Pinned)", until - 1, 1)
        return self.call("cudaStreamSynchronize", at + 2, until - at - 1)

    def text(self):
        return json.dumps(self.top_level | {"traceEvents": self.events}, indent=1)

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.text())
        return path

    def load(self, **options):
        with tempfile.TemporaryDirectory() as folder:
            return traceattn.load(self.save(Path(folder) / "paper.json"), **options)

    def figures(self, **options):
        return self.load(**options).to_dict()


def simulate(program, steps=3, **paper_options):
    """Run (what, host time, device time) entries on one stream: attention, cudnn, matmul, pointwise, item or data."""
    paper, host, free = Paper(**paper_options), 0, 0
    for _ in range(steps):
        began = host
        for what, host_us, device_us in program:
            start = max(host + host_us + 10, free + 1)
            if what == "data":
                paper.range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", host, host_us)
                host += host_us
            elif what == "item":
                paper.item(host + host_us, start + 1)
                host, free = start + 4, start + 1
            else:
                if what in ("attention", "cudnn"):
                    kernel = CUDNN_FORWARD if what == "cudnn" else FLASH_FORWARD
                    paper.sdpa(host + host_us - 4, start, device_us, kernel=kernel)
                else:
                    name, kernel = ("aten::mm", GEMM) if what == "matmul" else ("aten::gelu", POINTWISE)
                    paper.op(name, host, host_us + 4).launch(kernel, host + host_us, start, device_us)
                host, free = host + host_us + 5, start + device_us
        paper.step(began, host - began)
    return paper


def microseconds(times_ms):
    """The parts that are not zero."""
    return {part: round(time_ms * 1000, 3) for part, time_ms in times_ms.items() if time_ms}


def codes(figures, key="findings"):
    return [one["code"] for one in figures[key]]
