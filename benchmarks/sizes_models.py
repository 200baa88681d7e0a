"""The training steps of benchmarks/sizes.py: bf16 autocast over fp32 weights, clipping, AdamW and a `loss.item()`."""

import itertools

import torch
import torch._dynamo  # optimizers import it, which would take seconds in each fork
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, RobertaConfig, RobertaForSequenceClassification

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
HEAD_DIM = 64
PADDED_BATCHES = 16


class Block(nn.Module):
    def __init__(self, width, *, causal, by_hand):
        super().__init__()
        self.causal, self.by_hand = causal, by_hand
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        if self.by_hand:
            mixed = (q @ k.transpose(-2, -1) * HEAD_DIM**-0.5).softmax(-1) @ v
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Transformer(nn.Module):
    """Over tokens, or without a vocabulary over the patches of images."""

    def __init__(self, layers, width, vocabulary, classes, *, causal=False, by_hand=False, recompute=False, chunks=0):
        super().__init__()
        self.causal, self.recompute, self.chunks = causal, recompute, chunks
        self.embed = nn.Embedding(vocabulary, width) if vocabulary else nn.Conv2d(3, width, 16, 16)
        self.blocks = nn.ModuleList(Block(width, causal=causal, by_hand=by_hand) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes, bias=False)

    def forward(self, inputs, targets):
        x = self.embed(inputs)
        x = x.flatten(2).transpose(1, 2).float() if x.dim() == 4 else x
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        x = self.norm(x).flatten(0, 1) if self.causal else self.norm(x[:, 0])
        if not self.chunks:
            return self.summed_loss(x, targets.flatten()) / targets.numel()
        parts = zip(x.chunk(self.chunks), targets.flatten().chunk(self.chunks), strict=True)
        return sum(checkpoint(self.summed_loss, *part, use_reentrant=False) for part in parts) / targets.numel()

    def summed_loss(self, x, targets):
        return functional.cross_entropy(self.head(x).float(), targets, reduction="sum")


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        first, second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.body = nn.Sequential(first, nn.BatchNorm2d(width), nn.ReLU(), second, nn.BatchNorm2d(width))

    def forward(self, x):
        return (x + self.body(x)).relu()


class ResNet(nn.Module):
    def __init__(self, widths, depth):
        super().__init__()
        layers = []
        for before, width in itertools.pairwise([3, *widths]):
            stride = 4 if before == 3 else 2
            layers += [nn.Conv2d(before, width, stride, stride), *(Residual(width) for _ in range(depth))]
        self.body, self.head = nn.Sequential(*layers), nn.Linear(widths[-1], 1000)

    def forward(self, images, targets):
        return functional.cross_entropy(self.head(self.body(images).mean((2, 3))), targets)


class FromTransformers(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, labels, mask=None):
        return self.model(input_ids=tokens, attention_mask=mask, labels=labels).loss


def model_of(name, **options):
    """On the CPU they are tiny, to try the script out."""
    layers, width = (8, 768) if ON_GPU else (1, HEAD_DIM)
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": width // HEAD_DIM}
    sizes |= {"intermediate_size": 4 * width, "vocab_size": 32000, "use_cache": False}
    if name == "roberta":
        config = RobertaConfig(**sizes, max_position_embeddings=1026, num_labels=8)
        return FromTransformers(RobertaForSequenceClassification(config))
    if name == "neox":
        return FromTransformers(GPTNeoXForCausalLM(GPTNeoXConfig(**sizes)))
    if name == "resnet":
        return ResNet(*(((96, 192, 384, 768), 4) if ON_GPU else ((4, 8), 1))).to(memory_format=torch.channels_last)
    layers, width, vocabulary, classes, usual = {
        "decoder": (12, 1024, 65536, 65536, {"causal": True}),
        "encoder": (12, 768, 30528, 8, {"by_hand": True}),
        "vit": (12, 768, 0, 1000, {}),
        "checkpointed": (8, 1280, 8192, 8192, {"causal": True, "recompute": True}),
    }[name]
    if not ON_GPU:
        layers, width, vocabulary, classes = 1, HEAD_DIM, min(vocabulary, 100), 100
    return Transformer(layers, width, vocabulary, classes, **usual | options)


def batches_of(name, model, batch, length, trim, spread):
    labels = torch.randint(8, (batch,))
    if length is None:
        images = torch.randn(batch, 3, *[224 if ON_GPU else 32] * 2)
        return [(images.to(memory_format=torch.channels_last) if name == "resnet" else images, labels)]
    tokens = torch.randint(2, 8192 if ON_GPU else 100, (batch, length))
    if name != "roberta":
        return [(tokens, tokens if name == "neox" or model.causal else labels)]
    batches = []
    for real in (torch.randn(PADDED_BATCHES, batch) * spread).exp().mul(length / 4).long().clamp(1, length):
        kept = min(-(-int(real.max()) // 64) * 64, length) if trim else length
        batches.append((tokens[:, :kept].contiguous(), labels, (torch.arange(kept) < real[:, None]).long()))
    return batches


def training(name, batch, length=None, passes=1, trim=False, spread=0.35, **options):
    """`spread` is that of the logarithms of the real lengths, in batches that are padded."""
    if not ON_GPU:
        batch, length = max(batch // 16, 1), length and length // 16
    name = name.partition("-")[0]
    torch.manual_seed(0)
    with DEVICE:
        model = model_of(name, **options)
        batches = itertools.cycle(batches_of(name, model, batch, length, trim, spread))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step():
        for _ in range(passes):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
                loss = model(*next(batches))
            (loss / passes).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
