"""Small training loops that stand in for a user's script. scene_trials.py patches and records them."""

import copy
import functools
import itertools
import pickle
import random

import numpy as np
import torch
import torch._dynamo
import torch._functorch.aot_autograd
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset

LENGTH, WIDTH = 8, 16
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
MOMENTUM = functools.partial(torch.optim.SGD, momentum=0.9)


class Net(nn.Module):
    """Attends once with each mask."""

    def __init__(self, *masks, dropout=0.0, recompute=None):
        super().__init__()
        self.masks, self.recompute = masks, recompute
        self.patches = nn.Conv2d(3, WIDTH, 3, padding=1)
        self.qkv, self.dropout, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Dropout(dropout), nn.Linear(WIDTH, 4)

    def attend(self, x, mask):
        q, k, v = self.qkv(x).view(len(x), LENGTH, 3, 2, WIDTH // 2).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return x + self.dropout(attended.transpose(1, 2).flatten(2))

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        for mask in self.masks:
            if self.recompute is None:
                x = self.attend(x, mask)
            else:
                x = torch.utils.checkpoint.checkpoint(self.attend, x, mask, use_reentrant=self.recompute)
        return self.head(x.mean(1))


def example():
    """It draws from all three generators that an augmentation might use."""
    return torch.randn(3, 2, 4) * random.uniform(1, 2) + np.random.rand(), random.randrange(4)


class Examples(Dataset):
    def __len__(self):
        return 8  # Epochs end within the watched steps.

    def __getitem__(self, index):
        return example()[0] + index, index % 4


class Crops(Examples):
    """Each worker gets a copy of the generator."""

    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return torch.tensor(self.generator.normal(size=(3, 2, 4)), dtype=torch.float32), 0


class Stages(Examples):
    """The loop moves it on between epochs."""

    stage = 0

    def __getitem__(self, index):
        return example()[0] * (1 + self.stage), index % 4


def in_stages():
    data = Stages()
    loader = DataLoader(data, 2)
    for data.stage in itertools.count():
        yield from loader


class Resuming(IterableDataset):
    """Each epoch goes on where the last one ended, which a worker forgets."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __iter__(self):
        return ((torch.randn(3, 2, 4, generator=self.generator), index % 4) for index in range(32))


class Shuffled(IterableDataset):
    def __iter__(self):
        return iter([example() for _ in range(32)])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(example, None)


def train(make_model, optimizer=torch.optim.AdamW, loader=None, scaler=None):
    model = make_model()
    optimizer = optimizer(model.parameters(), lr=0.01)
    while True:
        for images, labels in loader or [(torch.randn(4, 3, 2, 4), torch.arange(4))]:
            loss = functional.cross_entropy(model(images), labels)
            (scaler.scale(loss) if scaler else loss).backward()
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
            optimizer.zero_grad()
            yield


def with_evaluation_and_copies():
    model = Net(CAUSAL)
    steps = train(lambda: model)
    for _ in steps:
        with torch.inference_mode():
            model(torch.zeros(1, 3, 2, 4)).numpy()
        twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
        nn.init.zeros_(twin.head.weight)
        with torch.no_grad():
            assert torch.allclose(twin(torch.ones(1, 3, 2, 4)), twin.head.bias, atol=0.01)
        yield
        break
    yield from steps


def with_autocast_switched_off():
    model = Net(CAUSAL)
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        with torch.autocast("cpu", enabled=False):
            loss = model(torch.randn(4, 3, 2, 4)).float().square().mean()
        loss.backward()
        assert not torch.is_autocast_enabled("cpu")
        optimizer.step()
        yield


def with_late_padding(compiled=False):
    """The first padded batch falls in a timed step."""
    model = Net(CAUSAL)
    steps = train(lambda: torch.compile(model) if compiled else model)
    for step in itertools.count(1):
        model.masks = [CAUSAL & (torch.arange(LENGTH) != 3) if step == 8 else CAUSAL]
        yield next(steps)


def packed_documents(**given):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes)).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    while True:
        tokens = torch.randint(50, (1, 32))
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(tokens, position_ids=torch.arange(8).repeat(1, 4), labels=tokens, **given).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def compiled_step():
    model = Net(CAUSAL)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    @torch.compile
    def backward(images):
        model(images).square().mean().backward()

    while True:
        backward(torch.randn(4, 3, 2, 4))
        optimizer.step()
        yield


def inference():
    model = Net(CAUSAL)
    while True:
        with torch.no_grad():
            model(torch.randn(4, 3, 2, 4))
        yield


def bare_tensors():
    weight = torch.randn(4, 4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.01)
    while True:
        (torch.randn(4, 4) @ weight).square().mean().backward()
        optimizer.step()
        yield


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(12, 2, 16, dropout=0.0, batch_first=True)

    def forward(self, images):
        return self.layer(images.view(4, 2, 12), src_mask=nn.Transformer.generate_square_subsequent_mask(2)).mean(1)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(12, 2, batch_first=True)

    def forward(self, images):
        x = images.view(4, 2, 12)
        attended, _ = self.attention(x, x, x)
        return attended.mean(1)


def eager_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, attn_implementation="eager", **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    while True:
        tokens = torch.randint(50, (2, 32))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


SCENES = {
    "multihead": lambda: train(Attending),
    "eager-llama": eager_llama,
    "plain": lambda: train(lambda: Net(CAUSAL)),
    "window": lambda: train(lambda: Net(CAUSAL.triu(-2))),
    "two-masks": lambda: train(lambda: Net(CAUSAL, CAUSAL.T[None, None].contiguous())),
    "torch-layer": lambda: train(lambda: Encoder()),
    "dropout": lambda: train(lambda: Net(CAUSAL, dropout=0.5, recompute=False)),
    "recompute": lambda: train(lambda: Net(CAUSAL, recompute=False)),
    "compiled-step": compiled_step,
    "reentrant": lambda: train(lambda: Net(CAUSAL, dropout=0.5, recompute=True)),
    "scaler": lambda: train(lambda: Net(CAUSAL), scaler=torch.amp.GradScaler("cpu")),
    "fused": lambda: train(lambda: Net(CAUSAL), functools.partial(torch.optim.AdamW, fused=True)),
    "rmsprop": lambda: train(lambda: Net(CAUSAL), torch.optim.RMSprop),
    "loader": lambda: train(lambda: Net(CAUSAL, dropout=0.5), loader=DataLoader(Examples(), 4, shuffle=True)),
    "stream": lambda: train(lambda: Net(CAUSAL), loader=forever(DataLoader(Stream(), 4))),
    "own-generator": lambda: train(lambda: Net(CAUSAL), loader=DataLoader(Crops(0), 4)),
    "unseeded-generator": lambda: train(lambda: Net(CAUSAL), loader=DataLoader(Crops(None), 4)),
    "stages": lambda: train(lambda: Net(CAUSAL), loader=in_stages()),
    "resuming": lambda: train(lambda: Net(CAUSAL), loader=epochs(DataLoader(Resuming(), 4))),
    "shuffled-stream": lambda: train(lambda: Net(CAUSAL), loader=epochs(DataLoader(Shuffled(), 4))),
    "late-padding": with_late_padding,
    "compiled-late-padding": lambda: with_late_padding(compiled=True),
    "packed": packed_documents,
    "packed-with-cache": lambda: packed_documents(use_cache=True),
    "scaled-momentum": lambda: train(lambda: Net(CAUSAL), MOMENTUM, scaler=torch.amp.GradScaler("cpu")),
    "momentum": lambda: train(lambda: Net(CAUSAL), MOMENTUM),
    "sequential": lambda: train(lambda: nn.Sequential(nn.Flatten(), nn.Linear(24, 4), nn.Tanh())),
    "compiled": lambda: train(lambda: torch.compile(Net(CAUSAL))),
    "evaluation": with_evaluation_and_copies,
    "autocast-off": with_autocast_switched_off,
    "inference": inference,
    "bare": bare_tensors,
}


def forever(loader):
    yield from loader


def epochs(loader):
    """With noise that the loop draws itself."""
    while True:
        for images, labels in loader:
            yield images + np.random.randn(), labels
