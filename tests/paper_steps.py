"""Builds a step op by op, as a host and one stream would run it. All times are microseconds."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import msgspec
from paper import BACKWARD_THREAD, BF16, FP32, GEMM, MAIN_THREAD, POINTWISE, Paper

import traceattn
from traceattn.trace.formats.recording import FORMAT_VERSION, Recorded

SGEMM = "void cutlass::Kernel2<cutlass_80_simt_sgemm_256x128_8x4_nn_align1>(Params)"
FOREACH = "void at::native::multi_tensor_apply_kernel<BinaryOpScalarFunctor>()"
TRANSPOSE, CONVOLUTION = "void cudnn::engines_precompiled::nchwToNhwcKernel<half>()", "sm90_xmma_fprop_implicit_gemm"
MI300 = {"id": 0, "name": "AMD Instinct MI300X", "computeMajor": 9, "computeMinor": 4}
V100 = {"id": 0, "name": "Tesla V100-SXM2-16GB", "computeMajor": 7, "computeMinor": 0}


class Step:
    """The host takes `host_us` for each launch. Each method adds to the step, and returns it."""

    def __init__(self, host_us=10, **top_level):
        self.paper, self.host_us, self.host, self.free = Paper(**top_level), host_us, 0, 0
        self.thread, self.step_start, self.steps, self.sequence = MAIN_THREAD, -1, 0, 100

    def op(self, name, *inputs, kernels, dtype=BF16, strides=None, **link):
        link = {"thread": self.thread} | link
        self.paper.op(name, self.host, self.host_us * len(kernels) - 1, *inputs, dtype=dtype, **link)
        if strides:
            self.paper.events[-1]["args"]["Input Strides"] = strides
        for kernel, duration_us in kernels:
            self.launch(kernel, duration_us, link["thread"])
        return self

    def launch(self, kernel, duration_us, thread=None):
        start = max(self.host + 8, self.free + 1)
        self.paper.launch(kernel, self.host + 2, start, duration_us, thread=thread or self.thread)
        self.host, self.free = self.host + self.host_us, start + duration_us
        return self

    @contextmanager
    def inside(self, name, *inputs, category="cpu_op", **options):
        """An op, a range or a Python frame around what is added meanwhile."""
        began, self.host = self.host, self.host + 1
        yield self
        self.host += 1
        if category == "cpu_op":
            self.paper.op(name, began, self.host - began - 0.5, *inputs, thread=self.thread, **options)
        else:
            self.paper.span(category, name, began, self.host - began - 0.5, self.thread)

    def range(self, name):
        return self.inside(name, category="user_annotation")

    def line(self, number):
        return self.inside(f"/home/ann/train.py({number}): step", category="python_function")

    @contextmanager
    def engine(self, node, sequence=None):
        """The engine's span of a node. What is added here and not under `node` is the work of hooks."""
        self.thread = BACKWARD_THREAD
        with self.inside(f"autograd::engine::evaluate_function: {node}", sequence=sequence, forward_thread=1):
            yield self
        self.thread = MAIN_THREAD

    def node(self, name, sequence):
        return self.inside(name, sequence=sequence, forward_thread=1)

    @contextmanager
    def backward(self, name, sequence=1):
        with self.engine(name, sequence), self.node(name, sequence):
            yield self

    def stores_gradient(self, shape):
        with self.engine("torch::autograd::AccumulateGrad"), self.inside("torch::autograd::AccumulateGrad", shape):
            return self

    def matmul(self, size, duration_us, *, dtype=BF16, columns=None):
        kernel = SGEMM if dtype == FP32 else GEMM
        return self.op("aten::mm", [size, size], [size, columns or size], kernels=[(kernel, duration_us)], dtype=dtype)

    def pointwise(self, duration_us=100, name="aten::gelu", kernel=POINTWISE, dtype=BF16):
        return self.op(name, [8192, 8192], kernels=[(kernel, duration_us)], dtype=dtype)

    def sdpa(self, duration_us, kernel, mask=None, strides=None, dropout=0.0):
        query = [4, 16, 4096, 64]
        inputs = (query, query, query, mask, dropout, False)
        strides = strides and [[4194304, 262144, 64, 1]] * 3 + [strides, [], []]
        return self.op("aten::scaled_dot_product_attention", *inputs, kernels=[(kernel, duration_us)], strides=strides)

    def convolution(self, kernels, *, height=56, benchmark=True, deterministic=False):
        """A least time of 239 µs."""
        image, weight, ones = [256, 128, height, 56], [128, 128, 3, 3], "[1, 1]"
        with self.inside("aten::convolution", image, weight, None, ones, ones, ones, False):
            flags = (benchmark, deterministic, True)
            return self.op("aten::cudnn_convolution", image, weight, ones, ones, ones, 1, *flags, kernels=kernels)

    def adam(self, name="AdamW", ops=(("lerp_", 300), ("mul_", 400), ("sqrt", 900), ("addcdiv_", 400))):
        with self.range(f"Optimizer.step#{name}.step"):
            for op, duration_us in ops:
                self.op(f"aten::_foreach_{op}", kernels=[(FOREACH, duration_us)])
        return self

    def training_pass(self, samples=8, duration_us=500, ops=1):
        """Forward and backward, on sequences of 512 tokens."""
        self.sequence += 1
        tokens, hidden, weight = [samples, 512], [samples * 512, 1024], [1024, 1024]
        with self.inside("aten::embedding", [32000, 1024], tokens):
            self.op("aten::index_select", [32000, 1024], 0, [samples * 512], kernels=[(POINTWISE, 5)])
        for _ in range(ops):
            self.op("aten::mm", hidden, weight, kernels=[(GEMM, duration_us)], sequence=self.sequence)
        with self.backward("MmBackward0", self.sequence):
            self.op("aten::mm", hidden, weight, kernels=[(GEMM, duration_us)])
        return self

    def pause(self, duration_us):
        self.host += duration_us
        return self

    def call(self, name, duration_us):
        self.paper.call(name, self.host, duration_us, self.thread)
        return self.pause(duration_us + 1)

    def sync(self, name="cudaStreamSynchronize"):
        return self.call(name, max(self.free - self.host, 0) + 2)

    def copy(self, direction, duration_us, size_bytes, op="aten::to"):
        """A blocking one, such as `DtoH (Device -> Pageable)`."""
        with self.inside(op):
            start = max(self.host + 8, self.free + 1)
            self.free = start + duration_us
            is_held = "Pageable" in direction
            self.call("cudaMemcpyAsync", self.free - self.host if is_held else 2)
            self.paper.work(f"Memcpy {direction}", start, duration_us)
            self.paper.events[-1]["args"]["bytes"] = size_bytes
            return self.sync()

    def item(self, op="aten::item"):
        return self.copy("DtoH (Device -> Pinned)", 1, 4, op)

    def next_step(self):
        self.paper.step(self.step_start, self.host - self.step_start)
        self.step_start, self.steps = self.host, self.steps + 1
        return self.pause(1)

    def recorded(self, **facts):
        self.paper.top_level["traceattn"] = msgspec.to_builtins(Recorded(FORMAT_VERSION, **facts))
        return self

    def load(self):
        """The true step is the traced one."""
        if self.host > self.step_start + 1:
            self.next_step()
        with tempfile.TemporaryDirectory() as folder:
            path = self.paper.save(Path(folder) / "paper.json")
            return traceattn.load(path, step_ms=max(self.free, self.step_start) / self.steps / 1000)


def repeated(add_step, steps=2, **options):
    step = Step(**options)
    for _ in range(steps):
        add_step(step)
        step.next_step()
    return step


def advised(report):
    return [finding.fix for finding in report.findings if finding.kind == "advice" and finding.fix]


def advice(report, fix):
    return next(finding for finding in report.findings if finding.fix == fix)


def saved_us(report, *fixes):
    return (report.to_dict()["step_ms"]["true"] - report.what_if(*fixes).step_ms) * 1000
