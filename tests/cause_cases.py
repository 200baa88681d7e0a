"""For every cause: a step where it shows, a near miss where it must be quiet, and its patch on a small script.

A script is written as a diff. A comment `# @kind Name key=value` stands for what the recorder notes of that line.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from paper import ALL_REDUCE, CUDNN_FORWARD, FLASH_FORWARD, FP32, GEMM, POINTWISE
from paper_jobs import Meet, Work, load_job, run_job
from paper_steps import CONVOLUTION, TRANSPOSE, V100, Step, repeated

import traceattn
from traceattn.trace.formats.recording import GC_RANGE, MaskPattern, PaddedBatch, Place, ScriptCall, SdpaCall


@dataclass(frozen=True)
class Case:
    fires: Callable  # gives a Step or a report
    says: str  # a part of the finding's title or text
    quiet: Callable
    script: str | None = None
    is_safe: bool = True
    refusal: str | None = None  # for a fix that has no patch: a part of the reason
    saves_us: float | None = None  # worked out on paper


def sample(name):
    return lambda: traceattn.load(Path(__file__).parent.parent / "sample_traces" / f"{name}.json.xz")


def noted(kind, line, name="", library=None, **values):
    return ScriptCall(kind, name, (Place("train.py", line),), library, values)


def matmul(**options):
    return Step(**options).matmul(8192, 2000)


# --- Switches


def nan_checks(reduction="aten::_is_any_true"):
    step = Step().op("aten::mm", kernels=[(GEMM, 100)], sequence=1)
    for _ in range(20):
        with step.engine("MmBackward0", 1):
            with step.node("MmBackward0", 1):
                step.matmul(2048, 100)
            step.pointwise(20, "aten::isnan").pointwise(20, reduction).item()
    return step


def new_tensors(maker="aten::empty"):
    step = Step()
    for _ in range(10):
        with step.inside(maker):
            step.pointwise(50, "aten::fill_")
        step.matmul(8192, 1600)
    return step


def convolutions(heights=(56, 56), **flags):
    step = Step()
    for height in heights:
        step.convolution([(CONVOLUTION, 2239)], height=height, **flags).next_step()
    return step


# --- The host


def pausing(name=None, duration_us=50_000):
    def add(step):
        step.matmul(8192, 2000).item()
        with step.range(name or "logging"):
            step.pause(duration_us)

    return repeated(add)


def freeing(inside_op=False):
    def add(step):
        with step.inside("aten::empty"):
            step.call("cudaMalloc", 1000)
            if inside_op:
                step.call("cudaFree", 1000)
        step.matmul(8192, 2000).item()
        if not inside_op:
            step.call("cudaFree", 1000)

    return repeated(add)


def compiling(duration_us):
    def add(step):
        with step.range("TorchDynamo Cache Lookup"):
            step.pause(duration_us)
        step.matmul(8192, 2000).item()

    return repeated(add)


def small_kernels(kernel_us):
    step = Step(host_us=50)
    for _ in range(40):
        step.matmul(1024, kernel_us)
    return step


def graph_replays(kernel_us):
    step = Step()
    for _ in range(10):
        step.call("cudaGraphLaunch", 10)
        start = max(step.host, step.free + 1)
        step.paper.work(GEMM, start, kernel_us)
        step.free = start + kernel_us
        for _ in range(10):
            with step.inside("aten::view"):
                step.pause(20)
    return step


def reading(times):
    step = Step(host_us=100)
    for _ in range(20):
        with step.line(7):
            step.matmul(2048, 100)
            if times:
                step.item()
    return step


def loading(duration_us):
    def add(step):
        with step.range("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"):
            step.pause(duration_us)
        step.matmul(8192, 2000).item()

    return repeated(add)


WEIGHTS = [[768, 768], [768]] * 10


def averaging(shapes=WEIGHTS, line=3):
    step = matmul(host_us=50)
    for shape in WEIGHTS:
        step.stores_gradient(shape)
    step.item()
    for shape in shapes:
        with step.line(line):
            step.op("aten::mul_", shape, 0.99, kernels=[(POINTWISE, 3)])
            step.op("aten::add_", shape, shape, kernels=[(POINTWISE, 3)])
    return step


# --- Copies

PAGEABLE_UPLOAD, PINNED_UPLOAD = "HtoD (Pageable -> Device)", "HtoD (Pinned -> Device)"
DOWNLOAD = "DtoH (Device -> Pageable)"


def uploading(direction=PAGEABLE_UPLOAD, duration_us=10_000):
    def add(step):
        with step.line(3):
            step.copy(direction, duration_us, 100_000_000)
        step.matmul(16384, 20_000).item()

    return repeated(add)


def downloading(comes_back=False):
    def add(step):
        step.matmul(16384, 20_000)
        with step.line(5):
            step.copy(DOWNLOAD, 30_000, 100_000_000).pause(10_000)
        if comes_back:
            step.copy(PINNED_UPLOAD, 2000, 100_000_000)
        step.matmul(8192, 2000).item()

    return repeated(add)


# --- Ops


def in_dtype(dtype):
    step = matmul()
    with step.line(2):
        return step.pointwise(1000, dtype=dtype)


def chain(**options):
    step = Step().matmul(8192, 1600)
    for _ in range(10):
        step.pointwise(**options)
    return step


def recomputing(ops):
    step = Step().op("aten::mm", kernels=[(GEMM, 1000)], sequence=1)
    with step.backward("MmBackward0"):
        for sequence in range(10, 10 + ops):
            step.op("aten::mm", kernels=[(GEMM, 250)], sequence=sequence)
        return step.op("aten::mm", kernels=[(GEMM, 2000)])


def indexing(node="IndexBackward0", op="aten::_index_put_impl_"):
    step = matmul()
    with step.backward(node):
        return step.op(op, [512, 256], kernels=[("indexing_backward_kernel", 3000)])


def logits(classes):
    step = Step().op("aten::mm", [4096, 1024], [1024, classes], kernels=[(GEMM, 500)])
    return step.op("aten::_log_softmax", [4096, classes], 1, False, kernels=[("cunn_SoftMaxForward", 500)], dtype=FP32)


def accumulating(passes):
    step = Step(host_us=50)
    for _ in range(passes):
        step.training_pass(samples=1, duration_us=8, ops=20)
    return step.adam(ops=[("add_", 5)])


def padded(longest):
    return Step().training_pass().recorded(padding=(PaddedBatch(512, (longest, *[100] * 7)),))


# --- Attention

SQUARE, ROWS = [1, 1, 4096, 4096], [0, 0, 4096, 1]


def masked(pattern, kind="neither"):
    query = (4, 16, 4096, 64)
    call = SdpaCall(query, query, "bf16", False, True, ("sdpa-cudnn",), {}, "sdpa-cudnn", kind, pattern)
    return Step().sdpa(1000, CUDNN_FORWARD, SQUARE, ROWS).recorded(sdpa=(call,))


def in_math(mask_strides, head_dim=64):
    step, query = Step(), [4, 16, 4096, head_dim]
    call = step.inside("aten::scaled_dot_product_attention", query, query, query, [1, 16, 4096, 4096], 0.0, False)
    with call, step.inside("aten::_scaled_dot_product_attention_math"):
        step.op("aten::bmm", kernels=[(GEMM, 5000)]).op("aten::_softmax", kernels=[("softmax_warp_forward", 9000)])
        step.op("aten::bmm", kernels=[(GEMM, 5000)])
    strides = [16 * 4096 * head_dim, 4096 * head_dim, head_dim, 1]
    step.paper.events[-1]["args"]["Input Strides"] = [strides] * 3 + [mask_strides, [], []]
    return step


PERMUTED, CONTIGUOUS = [16, 1, 65536, 16], [0, 4096**2, 4096, 1]
EFFICIENT_FORWARD = "fmha_cutlassF_bf16_aligned_64x64_rf_sm80(PyTorchMemEffAttention::AttentionKernel::Params)"


# --- Several GPUs


def data_parallel_passes(syncs_each):
    step = Step()
    for number in range(4):
        with step.range("DistributedDataParallel.forward"):
            step.pause(5)
        step.training_pass()
        if syncs_each or number == 3:
            with step.engine("torch::autograd::AccumulateGrad"):
                step.op("c10d::allreduce_", kernels=[(ALL_REDUCE, 1000)])
    return step.adam(ops=[("add_", 5)])


def searching(searches=True):
    def add(step):
        with step.range("DistributedDataParallel.forward"):
            step.matmul(1024, 20)
            if searches:
                with step.inside("torch.distributed.ddp.reducer::search_unused_parameters"):
                    step.pause(500)
        step.matmul(8192, 2000).item()

    return repeated(add)


def replicating(gpus):
    step = Step()
    with step.range("DataParallel.forward"):
        if gpus > 1:
            step.op("Broadcast", kernels=[("ncclDevKernel_Broadcast_RING_LL(ncclDevKernelArgsStorage<4096ul>)", 1000)])
        return step.matmul(8192, 2000)


def job(late_us=0, transfer_us=10):
    def program(rank, _):
        return [Work("matmul", 2000 + late_us * rank), Meet("allreduce", (0, 1), transfer_us)]

    return load_job(run_job(program, 2))


CASES = {
    "async-launch": Case(
        sample("launch_blocking"),
        "Unset CUDA_LAUNCH_BLOCKING",
        matmul,
        """
         import os
        -os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
         import torch
        """,
    ),
    "no-anomaly": Case(
        nan_checks,
        "tests 20 gradients per step for NaN",
        partial(nan_checks, "aten::any"),  # a hook of the user's
        """
        -torch.autograd.set_detect_anomaly(True)  # @anomaly set_detect_anomaly on=True
        -with torch.autograd.detect_anomaly():  # @anomaly detect_anomaly on=True
        -    loss.backward()
        +loss.backward()
        """,
    ),
    "no-deterministic": Case(
        new_tensors,
        "fills 10 new tensors per step",
        partial(new_tensors, "aten::zeros"),
        """
         torch.manual_seed(0)
        -torch.use_deterministic_algorithms(True)  # @deterministic on=True
        -torch.backends.cudnn.deterministic = True  # @cudnn-deterministic on=True
        """,
        is_safe=False,
        saves_us=510,
    ),
    "cudnn-benchmark": Case(
        partial(convolutions, benchmark=False),
        "Let cuDNN time its algorithms",
        partial(convolutions, (56, 57), benchmark=False),
        """
         import torch
        +torch.backends.cudnn.benchmark = True
         train()
        """,
    ),
    "no-gc": Case(
        partial(pausing, GC_RANGE),
        "Stop calling gc.collect(), which takes 50.0 ms per step",
        pausing,
        """
         gc.collect()  # @gc calls=1
         for batch in loader:
             step(batch)
        -    gc.collect()  # @gc calls=16
        """,
        saves_us=50_000,
    ),
    "no-stall": Case(pausing, "Speed up logging", partial(pausing, GC_RANGE), saves_us=50_000),
    "no-empty-cache": Case(
        freeing,
        "Stop calling torch.cuda.empty_cache()",
        partial(freeing, inside_op=True),
        """
         for batch in loader:
             step(batch)
        -    if torch.cuda.is_available():
        -        torch.cuda.empty_cache()  # @empty-cache calls=16
        """,
        saves_us=2000,
    ),
    "allocator-stall": Case(partial(freeing, inside_op=True), "cudaMalloc", freeing),
    "compile-wait": Case(partial(compiling, 1500), "check its guards", partial(compiling, 5)),
    "graphs": Case(partial(small_kernels, 5), "not 40 launches", partial(small_kernels, 100), refusal="rewritten"),
    "reduce-overhead": Case(
        partial(small_kernels, 5),
        "CUDA graphs",
        partial(small_kernels, 100),
        """
         model = Net()  # @model Net
        +model.compile(mode="reduce-overhead")
        """,
    ),
    "between-graphs": Case(partial(graph_replays, 20), "between the CUDA graphs", partial(graph_replays, 2000)),
    "no-sync": Case(
        partial(reading, True),
        "Remove 20 reads of .item() at train.py",
        partial(reading, False),
        """
        -args = TrainingArguments("out")  # @trainer TrainingArguments logging_nan_inf_filter=True
        +args = TrainingArguments("out", logging_nan_inf_filter=False)
        """,
    ),
    "no-data-wait": Case(
        partial(loading, 5000),
        "waits 5.0",
        partial(loading, 5),
        """
        -loader = DataLoader(data, 32)  # @loader DataLoader num_workers=0
        +loader = DataLoader(data, 32, num_workers=4, pin_memory=True)
        """,
        saves_us=5000,
    ),
    "foreach": Case(
        averaging,
        "Batch the loop over 20 tensors at train.py:3, which makes 40 launches",
        partial(averaging, [[32, 768], [32]] * 10),  # a loop over activations
        """
         import torch
        -for mean, p in zip(ema.parameters(), model.parameters()):
        -    mean.mul_(decay).add_(p.data, alpha=1 - decay)
        +turns = list(zip(ema.parameters(), model.parameters()))
        +torch._foreach_mul_([mean for mean, p in turns], decay)
        +torch._foreach_add_([mean for mean, p in turns], [p.data for mean, p in turns], alpha=1 - decay)
        """,
    ),
    "pin-memory": Case(
        uploading,
        "Pin the 100 MB that each step uploads at train.py:3",
        partial(uploading, PINNED_UPLOAD),
        """
        -loader = DataLoader(data, 32)  # @loader DataLoader dataset='Images'
        +loader = DataLoader(data, 32, pin_memory=True)
         for x, y in loader:  # @batch Images
        -    x, y, z = x.to(device), y.cuda(), z.to("cpu")
        +    x, y, z = x.to(device, non_blocking=True), y.cuda(non_blocking=True), z.to("cpu")
        """,
        saves_us=8000,  # 100 MB take 2 ms at 50 GB/s
    ),
    "no-download": Case(
        downloading,
        "Stop copying 100 MB to the CPU at train.py:5",
        partial(downloading, comes_back=True),
        refusal="rewritten for the GPU",
        saves_us=39_930,  # the copy and the pause, less two passes over the tensor
    ),
    "exposed-transfer": Case(partial(uploading, PINNED_UPLOAD), "Prefetch the 100 MB", uploading),
    "no-fp64": Case(
        partial(in_dtype, "double"),
        "1.00 ms of ops in fp64, at train.py:2",
        lambda: matmul().op("aten::mul", [8192, 8192], [], kernels=[(POINTWISE, 1000)]),
        """
         total = total.double()
        -loss = F.cross_entropy((2 * x).double(), y).sum(dtype=torch.float64)
        +loss = F.cross_entropy((2 * x).float(), y).sum(dtype=torch.float32)
        """,
        is_safe=False,
        saves_us=500,
    ),
    "bf16": Case(
        lambda: Step().matmul(8192, 22_000, dtype=FP32),
        "Run in bf16",
        matmul,
        """
         import torch
        -loss = model(x)  # @forward Net
        +with torch.autocast("cuda", dtype=torch.bfloat16):
        +    loss = model(x)
         loss.backward()  # @backward
        """,
    ),
    "tf32": Case(
        lambda: Step().matmul(8192, 22_000, dtype=FP32),
        "allow TF32",
        lambda: Step(deviceProperties=[V100]).matmul(8192, 80_000, dtype=FP32),
        """
         import torch
        +torch.set_float32_matmul_precision("high")
        """,
    ),
    "fp16": Case(
        lambda: Step(deviceProperties=[V100]).matmul(8192, 80_000),
        "Use fp16 in place of bf16",
        lambda: Step().matmul(8192, 80_000),
        """
        -trainer = Trainer(precision="bf16-mixed")  # @lightning Trainer
        +trainer = Trainer(precision="16-mixed")
        """,
    ),
    "pad-dims": Case(
        lambda: Step().matmul(4096, 13_000, columns=50257),
        "Pad the dimension 50257 to 50304",
        lambda: Step().matmul(4096, 13_000, columns=50304),
        refusal="",
    ),
    "compile": Case(
        chain,
        "Compile the model",
        partial(chain, name="triton_poi_fused_gelu_0", kernel="triton_poi_fused_gelu_0"),
        """
         model = Net().cuda()  # @model Net
        +model.compile()
        """,
        saves_us=744,  # 1.4 passes over 134 MB at 85% of 3.35 TB/s are 66 µs, and 19% of the ops' 1,000 µs stay
    ),
    "channels-last": Case(
        lambda: Step().convolution([(TRANSPOSE, 300), (CONVOLUTION, 700)]),
        "channels-last",
        lambda: Step().convolution([(CONVOLUTION, 700)]),
        """
         import torch
         model = Net()  # @model Net
        +torch.nn.utils.convert_conv2d_weight_memory_format(model, torch.channels_last)
        """,
        saves_us=300,
    ),
    "fused-optimizer": Case(
        lambda: matmul().adam(),
        "Fuse AdamW",
        lambda: matmul().adam("Lion"),
        """
        -optimizer = AdamW(model.parameters(), foreach=True)  # @optimizer AdamW
        +optimizer = AdamW(model.parameters(), fused=True)
        """,
        saves_us=1265,  # addcdiv makes four passes in 400 µs, so seven take 700, and 5% more
    ),
    "no-recompute": Case(
        partial(recomputing, 4),
        "Turn checkpointing off",
        partial(recomputing, 2),  # a custom backward pass
        """
        -x = checkpoint(block, x, use_reentrant=False)  # @checkpoint
        +x = block(x)
        """,
        saves_us=1000,
    ),
    "slow-op": Case(indexing, "Use index_select", partial(indexing, "IndexSelectBackward0", "aten::index_add_")),
    "chunked-loss": Case(partial(logits, 50304), "4,096 tokens by 50,304", partial(logits, 1000), refusal="logits"),
    "micro-batch": Case(
        partial(accumulating, 2),
        "not 2 of 1",
        partial(accumulating, 1),
        """
        -args = Arguments(gradient_accumulation_steps=2)  # @trainer Arguments gradient_accumulation_steps=2
        +args = Arguments(gradient_accumulation_steps=1, per_device_train_batch_size=2)
        """,
        is_safe=False,  # this trace has no memory
    ),
    "trim-padding": Case(
        partial(padded, 120),
        "120 tokens, not to 512",
        partial(padded, 500),
        """
         for texts in loader:
        -    batch = tokenizer(texts, padding="max_length")
        +    batch = tokenizer(texts, padding="longest", pad_to_multiple_of=64)
             model(**batch)  # @forward Net
        """,
    ),
    "sdpa": Case(
        sample("eager_gpt"),
        "Replace hand-written attention",
        lambda: Step().sdpa(1000, CUDNN_FORWARD),
        """
        -x = attention(x, x, x)[0]  # @multihead-attention need_weights=True
        +x = attention(x, x, x, need_weights=False)[0]
        """,
    ),
    "contiguous-mask": Case(
        partial(in_math, PERMUTED),
        "its stride 16 forces sdpa-math",
        partial(in_math, CONTIGUOUS),
        """
        -x = F.scaled_dot_product_attention(q, k, v, bias)  # @sdpa strided=True
        +x = F.scaled_dot_product_attention(q, k, v, bias.contiguous())
        """,
    ),
    "unfused-attention": Case(
        partial(in_math, CONTIGUOUS, head_dim=300), "Get a fused kernel", partial(in_math, PERMUTED)
    ),
    "is-causal": Case(
        lambda: masked(None, "causal"),
        "Pass is_causal=True",
        lambda: masked(None, "padding"),
        """
        -x = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)  # @sdpa mask='causal'
        +x = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        """,
    ),
    "flex": Case(
        partial(masked, MaskPattern("window", 0.1, 255, 0)),
        "Use FlexAttention for the window of 256 keys",
        partial(masked, MaskPattern("other", 0.9)),
        """
         import torch
        +from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        +import functools
        +compiled_flex_attention = torch.compile(flex_attention)
        +@functools.cache
        +def window_block_mask(left, right, length, device):
        +    def is_visible(batch, head, q, k):
        +        return (q - k <= left) & (k - q <= right)
        +    return create_block_mask(is_visible, None, None, length, length, device)
        +def window_attention(q, k, v, left, right, **options):
        +    block_mask = window_block_mask(left, right, q.size(-2), q.device)
        +    return compiled_flex_attention(q.to(v.dtype), k.to(v.dtype), v, block_mask=block_mask, **options)
        -x = F.scaled_dot_product_attention(q, k, v, mask, scale=0.1)  # @sdpa window='255,0'
        +x = window_attention(q, k, v, 255, 0, scale=0.1)
        """,
        is_safe=False,
    ),
    "cudnn": Case(
        lambda: Step().sdpa(1450, FLASH_FORWARD),
        "Select cuDNN attention",
        lambda: Step().sdpa(1000, CUDNN_FORWARD),
        """
         from torch.nn.attention import SDPBackend, sdpa_kernel
        -with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # @sdpa-kernel sdpa_kernel
        +with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, \
SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], set_priority=True):
             step()
        """,
    ),
    "flash": Case(
        lambda: Step().sdpa(3000, EFFICIENT_FORWARD),
        "flash attention in place of sdpa-efficient",
        lambda: Step().sdpa(1000, CUDNN_FORWARD),
        """
         from torch.nn.attention import SDPBackend, sdpa_kernel
        -model(x).backward()  # @forward Net
        +with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], \
set_priority=True):
        +    model(x).backward()
        """,
    ),
    "accumulate-locally": Case(
        partial(data_parallel_passes, syncs_each=True),
        "not in each of its 4 passes",
        partial(data_parallel_passes, syncs_each=False),
        """
         import torch
        +import contextlib
         for number, x in enumerate(loader):
        -    loss = model(x)  # @forward DistributedDataParallel
        -    loss.backward()  # @backward
        +    with contextlib.nullcontext() if ((number + 1) % 4 == 0) else model.no_sync():
        +        loss = model(x)
        +        loss.backward()
             if (number + 1) % 4 == 0:
                 optimizer.step()
        """,
        saves_us=3000,
    ),
    "no-unused-search": Case(
        searching,
        "search for unused parameters",
        partial(searching, False),
        """
        -model = DDP(model, find_unused_parameters=True)  # @ddp find_unused_parameters=True
        +model = DDP(model, find_unused_parameters=False)
        """,
        is_safe=False,
    ),
    "ddp": Case(partial(replicating, 2), "in place of nn.DataParallel", partial(replicating, 1), refusal="by hand"),
    "exposed-communication": Case(partial(job, transfer_us=2000), "not hidden", job),
    "no-straggler": Case(partial(job, late_us=2000), "Rank 1 is the straggler", job),
}
