"""The models that benchmarks/causes.py plants its causes in. No rule or constant was written for them."""

import os

import torch
import torch.nn.functional as F
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IS_REHEARSAL = DEVICE == "cpu"  # everything is then tiny
VOCABULARY = 256 if IS_REHEARSAL else 16384


def sized(real, rehearsed):
    return rehearsed if IS_REHEARSAL else real


class Block(nn.Module):
    def __init__(self, width, head_dim):
        super().__init__()
        self.heads = max(width // head_dim, 1)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def attend(self, q, k, v, mask):
        if mask is None:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.out(self.attend(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.up(self.norm2(x))))


class Language(nn.Module):
    def __init__(self, layers, width, head_dim=64):
        super().__init__()
        layers, width = sized(layers, 2), sized(width, 16)
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.blocks = nn.ModuleList(Block(width, head_dim) for _ in range(layers))

    def forward(self, tokens, mask=None):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x).flatten(0, 1)


def tokens_and_targets(batch, length):
    tokens = torch.randint(VOCABULARY, (sized(batch, 1), sized(length, min(length, 512))), device=DEVICE)
    return tokens, tokens.flatten().roll(-1)


class Convolutions(nn.Sequential):
    """Stages of (channels, kernel, stride, dilation), each of three layers, over inputs of 1 to 3 dimensions."""

    def __init__(self, dimensions, stages, channels=3):
        convolution, norm = (getattr(nn, f"{kind}{dimensions}d") for kind in ("Conv", "BatchNorm"))
        layers = []
        for width, kernel, stride, dilation in stages:
            for layer_stride in (stride, 1, 1):
                out, padding = sized(width, 4), dilation * (kernel // 2)
                layers += [convolution(channels, out, kernel, layer_stride, padding, dilation), norm(out), nn.ReLU()]
                channels = out
        pool = getattr(nn, f"AdaptiveAvgPool{dimensions}d")(1)
        super().__init__(*layers, pool, nn.Flatten(), nn.Linear(channels, 10))


def signals_and_targets(batch, *extent):
    batch, extent = sized(batch, 2), [sized(one, 8) for one in extent]
    return torch.randn(batch, 3, *extent, device=DEVICE), torch.randint(10, (batch,), device=DEVICE)


class Images(torch.utils.data.Dataset):
    def __init__(self):
        self.image = torch.randn(3, *[sized(192, 8)] * 2)

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.image, index % 10


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = sized(width, 8)
        self.entry, self.head = nn.Embedding(VOCABULARY, self.width), nn.Linear(self.width, 10)
        self.cell = nn.Linear(self.width, self.width)

    def forward(self, tokens):
        x, state = self.entry(tokens), torch.zeros(len(tokens), self.width, device=DEVICE)
        for time in range(x.size(1)):
            state = torch.tanh(self.cell(state) + x[:, time])
        return self.head(state)


class Lookup(nn.Module):
    def __init__(self, rows, width):
        super().__init__()
        self.table = nn.Parameter(torch.randn(rows, sized(width, 8)))
        self.head = nn.Linear(sized(width, 8), 10)

    def forward(self, index):
        return self.head(self.table[index % len(self.table)].mean(1))


def join_a_group_of_one():
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    backend = "gloo" if IS_REHEARSAL else "nccl"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
