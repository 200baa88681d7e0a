"""So small a batch that the host is the limit."""

import torch
from model import DEVICE, GPT, LENGTH, texts

model = GPT(layers=6).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
for tokens in texts(200 * 4, LENGTH // 4).to(DEVICE).split(4):
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
