"""Trainer in bf16, with eager attention and checkpointing."""

from model import HEAD_DIM, ON_GPU, VOCABULARY, WIDTH, texts
from transformers import PhiConfig, PhiForCausalLM, Trainer, TrainingArguments

sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": WIDTH // HEAD_DIM}
model = PhiForCausalLM(PhiConfig(vocab_size=VOCABULARY, num_hidden_layers=4, attn_implementation="eager", **sizes))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=24,
    bf16=ON_GPU,
    gradient_checkpointing=True,
    report_to="none",
)
Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in texts(100 * 24)]).train()
