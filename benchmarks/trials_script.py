"""The training scripts that benchmarks/trials.py tries fixes on. The models have random weights.

python benchmarks/trials_script.py CASE                          trains, and knows nothing of traceattn
python benchmarks/trials_script.py CASE --by-hand bf16+compile   makes those changes itself, and prints its step
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
import trials_turns
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, Dataset

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
VOCABULARY = 32_000 if ON_GPU else 64  # The CPU serves only to rehearse, with --shrink.
WARM_STEPS, TIMED_STEPS = 6, 20
BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


@dataclass
class Setup:
    build: Callable[[], nn.Module]
    batches: Callable[[], Iterator[Any]]
    loss: Callable[[nn.Module, Any], torch.Tensor]
    autocast: torch.dtype | None = torch.bfloat16
    backend: SDPBackend | None = None


def token_batches(batch: int, length: int) -> Callable[[], Iterator[torch.Tensor]]:
    return lambda: (torch.randint(VOCABULARY, (batch, length), device=DEVICE) for _ in repeat(None))


def image_batches(batch: int) -> Callable[[], Iterator[Any]]:
    def batches() -> Iterator[Any]:
        return repeat((torch.randn(batch, 3, 224, 224, device=DEVICE), torch.randint(1000, (batch,), device=DEVICE)))

    return batches


def language_loss(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def image_loss(model: nn.Module, batch: Any) -> torch.Tensor:
    images, labels = (tensor.to(DEVICE, non_blocking=True) for tensor in batch)
    return nn.functional.cross_entropy(model(images), labels)


def neox(changes: set[str], scale: Callable[[int], int]) -> Setup:
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    config = GPTNeoXConfig(vocab_size=VOCABULARY, num_hidden_layers=scale(6), **sizes)
    return Setup(
        lambda: GPTNeoXForCausalLM(config), token_batches(scale(8), scale(12) * 64), language_loss, autocast=None
    )


def phi(changes: set[str], scale: Callable[[int], int]) -> Setup:
    from transformers import PhiConfig, PhiForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    attention = "sdpa" if "sdpa" in changes else "eager"
    config = PhiConfig(vocab_size=VOCABULARY, num_hidden_layers=scale(6), attn_implementation=attention, **sizes)

    def build() -> nn.Module:
        model = PhiForCausalLM(config)
        if "no-recompute" not in changes:
            model.gradient_checkpointing_enable()
        return model

    return Setup(build, token_batches(scale(12), scale(16) * 64), language_loss)


def opt(changes: set[str], scale: Callable[[int], int]) -> Setup:
    """So small a batch that the host is the limit."""
    from transformers import OPTConfig, OPTForCausalLM

    config = OPTConfig(vocab_size=VOCABULARY, num_hidden_layers=scale(4))
    return Setup(lambda: OPTForCausalLM(config), token_batches(scale(4), 128), language_loss)


class SlowImages(Dataset):
    DECODING_S = 0.0003

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(self.DECODING_S)
        return torch.rand(3, 28, 28).repeat(1, 8, 8), index % 1000


def regnet(changes: set[str], scale: Callable[[int], int]) -> Setup:
    import timm

    workers = {"num_workers": 8, "pin_memory": True, "persistent_workers": True} if "no-data-wait" in changes else {}
    loader = DataLoader(SlowImages(), scale(64), shuffle=True, **workers)
    return Setup(lambda: timm.create_model("regnetx_080"), lambda: iter(loader), image_loss, torch.float16)


def mobilenet(changes: set[str], scale: Callable[[int], int]) -> Setup:
    import timm

    return Setup(
        lambda: timm.create_model("mobilenetv3_large_100"), image_batches(scale(320)), image_loss, torch.float16
    )


def mixer(changes: set[str], scale: Callable[[int], int]) -> Setup:
    import timm

    return Setup(lambda: timm.create_model("mixer_s16_224"), image_batches(scale(160)), image_loss, autocast=None)


class Decoder(nn.Module):
    """Passes SDPA a causal mask, or else a fixed bias that is a permuted view, as T5's is."""

    def __init__(self, layers: int, length: int, biased: bool, changes: set[str]) -> None:
        from traceattn.recorder.demo.vit import Block

        super().__init__()
        self.changes = changes
        self.tokens, self.head = nn.Embedding(VOCABULARY, 768), nn.Linear(768, VOCABULARY)
        self.blocks = nn.ModuleList(Block(768, 12) for _ in range(layers))
        if biased:
            bias = torch.randn(1, length, length, 12, dtype=torch.bfloat16 if ON_GPU else None)
            self.register_buffer("mask", bias.permute(0, 3, 1, 2))
        else:
            self.register_buffer("mask", torch.ones(length, length, dtype=torch.bool).tril())

    def attend(self, *qkv: torch.Tensor) -> torch.Tensor:
        if "is-causal" in self.changes:
            return nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        mask = self.mask.contiguous() if "contiguous-mask" in self.changes else self.mask
        return nn.functional.scaled_dot_product_attention(*qkv, attn_mask=mask)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens)
        for block in self.blocks:
            x = block(x, self.attend)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.roll(-1, 1).flatten())


def masked(changes: set[str], scale: Callable[[int], int]) -> Setup:
    length = scale(32) * 128
    return Setup(
        lambda: Decoder(scale(6), length, False, changes),
        token_batches(scale(4), length),
        lambda model, tokens: model(tokens),
        backend=SDPBackend.EFFICIENT_ATTENTION if ON_GPU else None,
    )


def biased(changes: set[str], scale: Callable[[int], int]) -> Setup:
    length = scale(16) * 64
    return Setup(
        lambda: Decoder(scale(6), length, True, changes), token_batches(scale(12), length), lambda model, x: model(x)
    )


class Stopwatch:
    """Times the steps of a run that was changed by hand, with nothing of traceattn's."""

    def __init__(self) -> None:
        self.steps = 0
        self.start_s = 0.0

    def step(self) -> None:
        self.steps += 1
        if self.steps in (WARM_STEPS, WARM_STEPS + TIMED_STEPS) and ON_GPU:
            torch.cuda.synchronize()
        if self.steps == WARM_STEPS:
            self.start_s = time.perf_counter()
        elif self.steps == WARM_STEPS + TIMED_STEPS:
            print(json.dumps({"step_ms": (time.perf_counter() - self.start_s) / TIMED_STEPS * 1e3}), flush=True)
            trials_turns.end_turn()
            raise SystemExit(0)


def train(setup: Setup, changes: set[str], stopwatch: Stopwatch | None) -> None:
    trials_turns.take_turn()
    with torch.device(DEVICE):
        model = setup.build().train()
    if "tf32" in changes:
        torch.set_float32_matmul_precision("high")
    if "channels-last" in changes:
        model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True if "fused-optimizer" in changes else None)
    if changes & {"compile", "graphs"}:
        model = torch.compile(model, mode="reduce-overhead" if "graphs" in changes else None)
    dtype = torch.bfloat16 if "bf16" in changes else setup.autocast if ON_GPU else None
    scaler = torch.amp.GradScaler(DEVICE, enabled=dtype == torch.float16)
    backend = next((BACKENDS[name] for name in changes if name in BACKENDS), setup.backend)
    for batch in setup.batches():
        with sdpa_kernel(backend) if backend else nullcontext(), torch.autocast(DEVICE, dtype, enabled=bool(dtype)):
            loss = setup.loss(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if stopwatch:
            stopwatch.step()


def train_with_trainer(changes: set[str], scale: Callable[[int], int], stopwatch: Stopwatch | None) -> None:
    """ELECTRA in fp32, with dropout, and changed by hand through Trainer's own arguments."""
    from transformers import ElectraConfig, ElectraForMaskedLM, Trainer, TrainerCallback, TrainingArguments

    class Timing(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if stopwatch:
                stopwatch.step()

    sizes = {"hidden_size": 768, "embedding_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    config = ElectraConfig(vocab_size=VOCABULARY, num_hidden_layers=scale(6), **sizes)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (2000, scale(8) * 64))]
    trials_turns.take_turn()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=scale(20),
            optim="adamw_torch_fused" if "fused-optimizer" in changes else "adamw_torch",
            bf16="bf16" in changes,
            use_cpu=not ON_GPU,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        with torch.device(DEVICE):
            model = ElectraForMaskedLM(config)
        Trainer(model, arguments, train_dataset=rows, callbacks=[Timing()]).train()


SETUPS = {setup.__name__: setup for setup in (neox, phi, opt, regnet, mobilenet, mixer, masked, biased)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=[*SETUPS, "electra"])
    parser.add_argument("--by-hand", metavar="FIX+FIX")
    parser.add_argument("--shrink", type=int, default=1, help="Divide the layers and the batch by this.")
    arguments = parser.parse_args()
    changes = set(arguments.by_hand.split("+")) if arguments.by_hand else set()
    stopwatch = Stopwatch() if changes else None

    def scale(count: int) -> int:
        return max(1, count // arguments.shrink)

    if arguments.case == "electra":
        train_with_trainer(changes, scale, stopwatch)
    else:
        train(SETUPS[arguments.case](changes, scale), changes, stopwatch)


if __name__ == "__main__":
    main()
