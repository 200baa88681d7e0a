"""The lines that the advice prints, run as they stand on a real model of transformers."""

import copy
import functools

import pytest
from cause_cases import CASES, noted
from paper_steps import advice

from traceattn.causes.known.bf16 import CAST_PARAMETERS
from traceattn.causes.known.flex import block_mask_lines
from traceattn.causes.known.no_sync import LIBRARY_SYNCS
from traceattn.causes.loops import batched
from traceattn.causes.registry import FIXES
from traceattn.causes.source_files import SourceFile

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from traceattn.recorder.masks import mask_pattern  # noqa: E402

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


def advised_lines(fix):
    return advice(CASES[fix].fires().load(), fix).lines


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


@pytest.mark.parametrize("fix", ["compile", "reduce-overhead"])
def test_a_model_of_torchs_own_class_gets_a_line_that_compiles_it(fix, monkeypatch):
    step = CASES[fix].fires().recorded(calls=(noted("model", 3, is_torchs_class=True),))
    graphs, compile_with = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda model, **_: compile_with(model, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    names = run(*advice(step.load(), fix).lines, model=torch.nn.Sequential(torch.nn.Linear(2, 2)), torch=torch)
    names["compiled_model"](torch.ones(2))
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
    run(*advised_lines("no-recompute"), model=model)
    assert not model.is_gradient_checkpointing
    assert torch.equal(model(**batch).logits, before)


def test_a_padded_vocabulary_keeps_the_softmax(model):
    model.resize_token_embeddings(50257, mean_resizing=False)
    before = model(TOKENS).logits.softmax(-1)
    pad, cut = advised_lines("pad-dims")
    run(pad.partition("vocabulary: ")[2], model=model)
    logits = model(TOKENS).logits
    assert logits.shape[-1] == 50304
    torch.testing.assert_close(run(cut, logits=logits)["logits"].softmax(-1), before)


def test_the_way_round_the_sync_inside_transformers_removes_it(model):
    def syncs(call):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call()
        return sum(event.name == "aten::item" for event in profile.events())

    assert syncs(lambda: model(TOKENS, use_cache=False)) == 1
    assert syncs(lambda: model(TOKENS, attention_mask=torch.ones_like(TOKENS))) == 1
    for known in LIBRARY_SYNCS[:2]:
        assert syncs(functools.partial(run, known.line, model=model, input_ids=TOKENS)) == 0


@pytest.mark.parametrize("pattern", ["window", "documents", "prefix"])
def test_the_advised_block_mask_is_the_mask_that_the_recorder_read(pattern):
    q, document, prefix_length = torch.arange(40)[:, None], torch.arange(40)[None] // 12, torch.tensor([9])
    k = q.T
    mask = {
        "window": (q - k <= 5) & (k - q <= 2),
        "documents": (document[0, q] == document[0, k]) & (k <= q),
        "prefix": (k <= q) | (k < 9),
    }[pattern]
    found = mask_pattern(mask, 40, 40)
    names = {"B": 1, "S": 40, "document": document, "prefix_length": prefix_length}
    built = run(block_mask_lines(found)[0], create_block_mask=lambda mask_mod, *_: mask_mod(0, 0, q, k), **names)
    assert found.name == pattern and torch.equal(built["block_mask"], mask)


@pytest.mark.parametrize(
    "body",
    [
        "mean.mul_(decay).add_(p, alpha=1 - decay)",
        "mean.data.copy_(decay * mean.data + (1 - decay) * p.detach())",
        "mean.lerp_(p, 1 - decay)",
        "mean -= (mean - p) * 0.1\n    mean.addcmul_(p, p, value=decay)",
    ],
)
def test_a_batched_loop_computes_the_same(body, model, tmp_path):
    loop = f"for mean, p in zip(ema.parameters(), model.parameters()):\n    {body}\n"
    (tmp_path / "train.py").write_text(loop)
    lines, may_alias = batched(SourceFile(str(tmp_path / "train.py")).statement_at(1))
    emas = [copy.deepcopy(model) for _ in range(2)]
    with torch.no_grad():
        for p in model.parameters():
            p.normal_()
        for code, ema in zip((loop, "\n".join(lines)), emas, strict=True):
            run(code, torch=torch, ema=ema, model=model, decay=0.9)
    torch.testing.assert_close(*(ema.state_dict() for ema in emas), rtol=0, atol=0)
    assert not may_alias
