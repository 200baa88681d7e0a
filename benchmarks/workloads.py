"""Training steps with known bottlenecks, for the GPU benchmarks and the sample traces."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from traceattn.recorder.demo.vit import VIT_FOR_CPU, VIT_S16, Block, VitTraining, only

Step = Callable[[], object]
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
VOCABULARY = 8192
sdpa = nn.functional.scaled_dot_product_attention


def vit(batch: int) -> VitTraining:
    """The demo's model. Needs a process group."""
    return VitTraining(VIT_S16 if DEVICE.type == "cuda" else VIT_FOR_CPU, batch, DEVICE)


def hand_written_causal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
    scores = q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5
    return scores.masked_fill(~keep, float("-inf")).softmax(dim=-1) @ v


class Gpt(nn.Module):
    """Causal, with 12 heads of 64. `attention` is an SDPA backend, `default`, `mask` or `eager` (hand-written)."""

    def __init__(self, length: int, layers: int, width: int = 768) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.ModuleList(Block(width, width // 64) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
        self.register_buffer("keep", torch.ones(length, length, dtype=torch.bool).tril(), persistent=False)

    def forward(self, tokens: torch.Tensor, attention: str = "default") -> torch.Tensor:
        """The loss of predicting each next token."""
        if attention == "eager":
            attend = partial(hand_written_causal, keep=self.keep)
        else:
            attend = partial(sdpa, attn_mask=self.keep) if attention == "mask" else partial(sdpa, is_causal=True)
        x = self.tokens(tokens[:, :-1]) + self.positions
        for block in self.blocks:
            x = block(x, attend)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


class GptTraining:
    """bf16 autocast and fused AdamW. It never waits for the device."""

    def __init__(self, batch: int, length: int, layers: int) -> None:
        self.model = Gpt(length, layers).to(DEVICE)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), lr=1e-4, fused=True, capturable=DEVICE.type == "cuda"
        )
        self.tokens = torch.randint(VOCABULARY, (batch, length + 1), device=DEVICE)

    def step(self, attention: str) -> None:
        self.optimizer.zero_grad()
        with only(attention), torch.autocast(DEVICE.type, torch.bfloat16):
            loss = self.model(self.tokens, attention)
        loss.backward()
        self.optimizer.step()


def as_cuda_graph(step: Step) -> Step:
    """Capture a step. The caller keeps its model alive."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def logging_gradients(step: Step, model: nn.Module, *, wait: bool) -> Step:
    """ProfileRun each gradient's norm after the step. With `wait`, read each at once; else leave it on the device."""

    def logged() -> None:
        step()
        for parameter in model.parameters():
            norm = parameter.grad.norm()
            if wait:
                norm.item()

    return logged


def reading_loss(step: Step, value: torch.Tensor, *, wait: bool) -> Step:
    """End the step with a reduction, and with `wait` read it, as a loop that prints its loss does."""

    def read() -> None:
        step()
        total = value.sum()
        if wait:
            total.item()

    return read


class SlowBatches(IterableDataset):
    def __init__(self, batch: torch.Tensor, delay_ms: float) -> None:
        self.batch = batch.cpu().pin_memory() if DEVICE.type == "cuda" else batch.clone()
        self.delay_ms = delay_ms

    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            if self.delay_ms:
                time.sleep(self.delay_ms / 1000)
            yield self.batch


def loading(step: Step, inputs: torch.Tensor, delay_ms: float) -> Step:
    """Fill `inputs` before each step from a DataLoader that has no workers, and takes `delay_ms` for a batch."""
    batches = iter(DataLoader(SlowBatches(inputs, delay_ms), batch_size=None))

    def loaded() -> None:
        inputs.copy_(next(batches), non_blocking=True)
        step()

    return loaded
