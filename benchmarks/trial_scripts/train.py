"""A plain loop in fp32."""

import torch
from model import DEVICE, GPT, texts

model = GPT().to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
for tokens in texts(200 * 16).to(DEVICE).split(16):
    loss = model(tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
