"""accelerate in bf16, with a causal mask as a tensor."""

import torch
from accelerate import Accelerator
from model import GPT, ON_GPU, texts

accelerator = Accelerator(mixed_precision="bf16" if ON_GPU else "no")
model = GPT()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
loader = torch.utils.data.DataLoader(texts(200 * 48), batch_size=48)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for tokens in loader:
    accelerator.backward(model(tokens))
    optimizer.step()
    optimizer.zero_grad()
