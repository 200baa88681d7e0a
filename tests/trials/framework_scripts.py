"""A training under each framework. Run alone, it prints its losses, what shows the fixes, and its checkpoint's keys."""

ENDING = """
print("RESULT", json.dumps({"losses": losses, "signs": signs, "keys": sorted(keys)}))
"""

TINY_LLAMA = """
import json, torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=20, attn_implementation="eager", **sizes))
rows = [[(row + at) % 7 for at in range(12)] for row in range(32)]
dtypes = set()
model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: dtypes.add(str(output.dtype)))
"""
AFTER_TRAINER = """
trainer.train()
trainer.save_model("final")
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
keys = load_file("final/model.safetensors")
signs = {"bf16": "torch.bfloat16" in dtypes, "no-recompute": not model.is_gradient_checkpointing}
signs["sdpa"] = model.config._attn_implementation == "sdpa"
signs["fused-optimizer"] = bool(trainer.optimizer.defaults["fused"])
"""

TRAINER = (
    TINY_LLAMA
    + """
from transformers import HfArgumentParser, Trainer, TrainingArguments

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
model.gradient_checkpointing_enable()
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
"""
    + AFTER_TRAINER
    + ENDING
)
TRAINER_OPTIONS = (
    "--output_dir out --use_cpu --max_steps 24 --per_device_train_batch_size 2 --logging_steps 1 --learning_rate 0.01 "
    "--optim adamw_torch --report_to none --gradient_checkpointing"
)

TRL = (
    TINY_LLAMA
    + """
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

words = Tokenizer(models.WordLevel({str(number): number for number in range(20)}, unk_token="18"))
config = SFTConfig(
    "out",
    use_cpu=True,
    bf16=False,  # TRL checkpoints unless it is told not to.
    max_steps=24,
    per_device_train_batch_size=2,
    logging_steps=1,
    learning_rate=0.01,
    report_to="none",
)
trainer = SFTTrainer(
    model,
    config,
    train_dataset=Dataset.from_dict({"input_ids": rows}),
    processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="19", pad_token="19"),
)
"""
    + AFTER_TRAINER
    + ENDING
)

NET = """
import torch
from torch.utils.checkpoint import checkpoint

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)), torch.nn.Tanh())
        self.head, self.calls, self.dtype_seen = torch.nn.Linear(8, 1), [], None
        self.block[0].register_forward_pre_hook(lambda *_: self.calls.append(1))

    def forward(self, x):
        y = self.head(checkpoint(self.block, x, use_reentrant=False))
        self.dtype_seen = y.dtype
        return (y.float() - x[:, :1]).square().mean()

def make_loader():
    torch.manual_seed(0)
    return torch.utils.data.DataLoader(torch.randn(24 * 4, 8), batch_size=4)

def signs_of(net, optimizer, loader):
    return {
        "bf16": net.dtype_seen == torch.bfloat16,
        "no-recompute": len(net.calls) == 24,
        "fused-optimizer": bool(optimizer.defaults["fused"]),
        "no-data-wait": loader.num_workers > 0,
    }
"""

LIGHTNING = (
    """
import json, lightning, torch
from parts.net import Net, make_loader, signs_of

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        loss = self.net(batch)
        losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)

loader, task, losses = make_loader(), Task(), []
trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, gradient_clip_val=1.0)
trainer.fit(task, loader)
trainer.save_checkpoint("final.ckpt")
keys, signs = torch.load("final.ckpt")["state_dict"], signs_of(task.net, trainer.optimizers[0], loader)
"""
    + ENDING
)

ACCELERATE = (
    """
import json, torch
from accelerate import Accelerator
from parts.net import Net, make_loader, signs_of

accelerator = Accelerator(cpu=True)
loader = make_loader()
net = Net()
optimizer = torch.optim.AdamW(net.parameters(), 0.01)
model, optimizer, batches = accelerator.prepare(net, optimizer, loader)
losses = []
for batch in batches:
    loss = model(batch)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
accelerator.save(accelerator.get_state_dict(model), "final.pt")
keys, signs = torch.load("final.pt"), signs_of(net, optimizer, loader)
"""
    + ENDING
)

TORCHRUN = (
    """
import json, time, torch
import torch.distributed as dist
from parts.net import Net, make_loader, signs_of

def main():
    dist.init_process_group("gloo")
    loader = make_loader()
    net = Net()
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    losses = []
    for batch in loader:
        loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if dist.get_rank() == 0:
        torch.save(net.state_dict(), "final.pt")
        keys, signs = torch.load("final.pt"), signs_of(net, optimizer, loader)
        """
    + ENDING.strip()
    + """
    dist.destroy_process_group()
    time.sleep(1)  # gloo's thread aborts the process if it still has a tensor to free when Python ends

if __name__ == "__main__":
    main()
"""
)
