"""The demo's model and training step: a vision transformer whose attention backend can be switched."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel

from traceattn.recorder.dispatch import SDPA_BACKENDS


@dataclass(frozen=True)
class Size:
    image: int
    patch: int
    width: int
    layers: int
    heads: int
    classes: int

    @property
    def tokens(self) -> int:
        return (self.image // self.patch) ** 2 + 1


VIT_S16 = Size(image=224, patch=16, width=384, layers=12, heads=6, classes=1000)
VIT_FOR_CPU = Size(image=128, patch=16, width=128, layers=2, heads=2, classes=10)


def only(backend: str) -> AbstractContextManager[object]:
    """Make SDPA use `flash`, `cudnn`, `efficient` or `math`. Other names leave the choice to torch."""
    forced = SDPA_BACKENDS.get(f"sdpa-{backend}")
    return nullcontext() if forced is None else sdpa_kernel(forced)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor, attend: Callable[..., torch.Tensor]) -> torch.Tensor:
        batch, tokens, width = x.shape
        q, k, v = self.qkv(self.norm(x)).view(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.projection(attend(q, k, v).transpose(1, 2).reshape(batch, tokens, width))
        return x + self.mlp(x)


def hand_written_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return (q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5).softmax(dim=-1) @ v


class VisionTransformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, size.width, size.patch, stride=size.patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, size.width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, size.tokens, size.width))
        self.blocks = nn.ModuleList(Block(size.width, size.heads) for _ in range(size.layers))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, size.classes))

    def forward(self, images: torch.Tensor, hand_written: bool) -> torch.Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], dim=1) + self.positions
        for block in self.blocks:
            x = block(x, hand_written_attention if hand_written else nn.functional.scaled_dot_product_attention)
        return self.head(x[:, 0])


class VitTraining:
    """DDP, AdamW and synthetic images; on a GPU also fp16 autocast with a GradScaler. Needs a process group."""

    def __init__(self, size: Size, batch: int, device: torch.device) -> None:
        self.device = device
        on_gpu = device.type == "cuda"
        self.model = nn.parallel.DistributedDataParallel(
            VisionTransformer(size).to(device), device_ids=[device.index] if on_gpu else None
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        # From the default scale the first steps overflow, and the scaler skips their optimizer step.
        self.scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=on_gpu)
        self.images = torch.randn(batch, 3, size.image, size.image, device=device)
        self.labels = torch.randint(size.classes, (batch,), device=device)

    def step(self, backend: str) -> None:
        self.optimizer.zero_grad()
        autocast = torch.autocast("cuda", torch.float16) if self.device.type == "cuda" else nullcontext()
        with only(backend), autocast:
            loss = nn.functional.cross_entropy(self.model(self.images, backend == "eager"), self.labels)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
