"""Lightning in fp32, with gradient clipping."""

import lightning
import torch
from model import GPT, texts


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = GPT(layers=3)

    def training_step(self, tokens):
        return self.model(tokens)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


trainer = lightning.Trainer(max_epochs=1, gradient_clip_val=1.0, logger=False, enable_checkpointing=False)
trainer.fit(Task(), torch.utils.data.DataLoader(texts(200 * 24), batch_size=24))
