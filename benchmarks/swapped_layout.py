"""A training loop with a common mistake: SDPA gets (batch, length, heads, head dim), as flash-attn would.

traceattn record benchmarks/swapped_layout.py
"""

import torch

BATCH, LENGTH, HEADS, HEAD_DIM = 8, 2048, 16, 128

device = "cuda" if torch.cuda.is_available() else "cpu"
projection = torch.nn.Linear(HEAD_DIM, 3 * HEAD_DIM, device=device, dtype=torch.bfloat16)
optimizer = torch.optim.SGD(projection.parameters(), lr=1e-4)
x = torch.randn(BATCH, LENGTH, HEADS, HEAD_DIM, device=device, dtype=torch.bfloat16)
for _ in range(100):
    q, k, v = projection(x).chunk(3, dim=-1)
    torch.nn.functional.scaled_dot_product_attention(q, k, v).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
