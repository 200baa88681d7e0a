"""Small trainings that resume, save and prune as real ones do. Run as `FRAMEWORK STEPS`."""

import os
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

framework, steps = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
tokens = torch.randint(32, (64, 8))


@register_optimizer_step_pre_hook
def pause(optimizer, *_):
    """A fused optimizer wins in the plain loop alone. Elsewhere, the starts for a proof would take too long."""
    is_winner = framework == "plain" and "RANK" not in os.environ and optimizer.defaults["fused"]
    time.sleep(0.02 if is_winner else 0.1)


def plain_loop():
    is_first = os.environ.get("RANK", "0") == "0"
    model = torch.nn.Sequential(torch.nn.Embedding(32, 8), torch.nn.Linear(8, 32))
    optimizer, out = torch.optim.AdamW(model.parameters()), Path("out")
    out.mkdir(exist_ok=True)
    saved = torch.load(out / "ckpt.pt") if (out / "ckpt.pt").exists() else {"step": 0, "model": model.state_dict()}
    model.load_state_dict(saved["model"])
    os.write(1, f"resumed at {saved['step']}\n".encode())  # The pieces of a `print` would mix with another rank's.
    trained = model
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        trained = torch.nn.parallel.DistributedDataParallel(model)
    try:
        for step in range(saved["step"] + 1, steps + 1):
            torch.nn.functional.cross_entropy(trained(tokens).mT, tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 5 == 0:
                if is_first:
                    torch.save({"step": step, "model": model.state_dict()}, out / "draft")
                    (out / "draft").replace(out / "ckpt.pt")
                    (out / f"done-{step - 5}").unlink(missing_ok=True)
                    (out / f"done-{step}").touch()
                if "RANK" in os.environ:
                    torch.distributed.barrier()
                assert torch.load(out / "ckpt.pt")["step"] == step, "a rank does not see what was saved"
    finally:
        if is_first:
            torch.save(model.state_dict(), "../model.pt")
    if "RANK" in os.environ:
        time.sleep(1)  # gloo's thread aborts the process if it still has a tensor to free when Python ends


def trainer():
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1))
    arguments = transformers.TrainingArguments(
        "out", max_steps=steps, save_steps=5, save_total_limit=2, report_to="tensorboard", optim="adamw_torch"
    )
    last = get_last_checkpoint("out") if Path("out").exists() else None
    print("resumed at", last.rpartition("-")[2] if last else 0, flush=True)
    dataset = [{"input_ids": row, "labels": row} for row in tokens]
    transformers.Trainer(model, arguments, train_dataset=dataset).train(resume_from_checkpoint=last)


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Embedding(32, 8), torch.nn.Linear(8, 32))

        def on_train_start(self):
            print("resumed at", self.global_step, flush=True)

        def training_step(self, batch, _):
            self.log("loss", loss := torch.nn.functional.cross_entropy(self.layers(batch).mT, batch))
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    saving = lightning.pytorch.callbacks.ModelCheckpoint("out", every_n_train_steps=5, save_last=True)
    fitting = lightning.Trainer(max_steps=steps, callbacks=[saving], log_every_n_steps=1, enable_progress_bar=False)
    last = "out/last.ckpt" if Path("out/last.ckpt").exists() else None
    fitting.fit(Model(), torch.utils.data.DataLoader(tokens, batch_size=4), ckpt_path=last)


{"plain": plain_loop, "trainer": trainer, "lightning": lightning}[framework]()
