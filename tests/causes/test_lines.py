"""The lines that the advice prints, run as they stand on a real model of transformers."""

import functools

import pytest
from traceattn.causes.precision import CAST_PARAMETERS

from traceattn.causes.registry import FIXES

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VOCABULARY = 50
TOKENS = torch.randint(VOCABULARY, (8, 16), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes))


def run(*lines, **names):
    exec("\n".join(lines), names)
    return names


def train(model, folder, **options):
    """Returns the loss."""
    pytest.importorskip("accelerate")
    settings = transformers.TrainingArguments(folder, max_steps=2, learning_rate=0.01, use_cpu=True, report_to=[])
    rows = [{"input_ids": row, "labels": row, "title": "Trainer must drop this column"} for row in TOKENS]
    trainer = transformers.Trainer(model, settings, train_dataset=rows, **options)
    loss = trainer.train().training_loss
    trainer.save_model(folder)
    return loss


def assert_trains_saves_and_reloads(model, folder):
    before = model.lm_head.weight.detach().clone()
    train(model, folder)
    reloaded = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=before.dtype)
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(reloaded.lm_head.weight, before)


def test_a_compiled_model_trains_saves_and_reloads(model, tmp_path, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    assert_trains_saves_and_reloads(run(*FIXES["compile"].lines, model=model)["model"], tmp_path)
    assert graphs


def test_cast_parameters_train_save_and_reload_and_rope_keeps_its_frequencies(model, tmp_path):
    frequencies = model.model.rotary_emb.inv_freq.clone()
    run(CAST_PARAMETERS, model=model)
    assert_trains_saves_and_reloads(model, tmp_path)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(model.model.rotary_emb.inv_freq, frequencies, rtol=0, atol=0)


def test_packed_documents_stay_apart_without_checkpointing(model):
    batch = {"input_ids": TOKENS[:2].view(1, -1), "position_ids": torch.arange(16).repeat(1, 2)}
    model.gradient_checkpointing_enable()
    before = model(**batch).logits
    run(*FIXES["no-recompute"].lines, model=model)
    assert not model.is_gradient_checkpointing
    assert torch.equal(model(**batch).logits, before)


def test_a_padded_vocabulary_keeps_the_softmax(model):
    before = model(TOKENS).logits.softmax(-1)
    pad, cut = FIXES["pad-dims"].lines
    run(pad, model=model)
    logits = model(TOKENS).logits
    assert logits.shape[-1] == 64
    torch.testing.assert_close(run(cut, logits=logits, old_size=VOCABULARY)["logits"].softmax(-1), before)
