"""Identities are planted in every text field of a trace, and none may come out."""

import gzip
import json
import random
import re
import string
import zipfile
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paper import FLASH_FORWARD, Paper, simulate

import traceattn
from traceattn.api import sharing
from traceattn.sharing.anonymous import names_for
from traceattn.sharing.excerpt import take_excerpt
from traceattn.sharing.listing import HEADING, listing
from traceattn.trace.privacy import without_random_words, without_secrets
from traceattn.trace.writer import trace_json

# Each gives itself away by its form. {0} is a word that stands nowhere else.
SELF_EVIDENT = [
    "/home/{0}/x.bin",
    "/Users/Jo {0}/My Data/x.bin",
    r"C:\Users\{0}\AppData",
    r"\\{0}\share\x",
    "/scratch/{0}",
    "/{0}",
    "/data/lr=0.1 {0}/ckpt",
    "/data/run one/{0} two",
    "~{0}/runs",
    "~{0}",
    "~/{0}/x",
    "../{0}/x",
    "{0}/runs/x.safetensors",
    "lambda at /opt/{0}/kernels.cu:12:3",
    "/tmp/torchinductor_{0}/ab/cab.py",
    "{0}@example.org",
    "jo.doe+x@{0}.example.org",
    "{0}@login01",
    "https://{0}:pw@example.org/x",
    "https://jo:{0}@example.org/x",
    "s3://bucket/x?X-Amz-Signature={0}",
    "https://{0}.example.org/hook",
    "api_key={0}",
    "--hf-token {0}",
    "--wandb_key '{0} two'",
    "['train.py', '--password', '{0}']",
    "Authorization: Bearer {0}",
    "authorization=Basic {0}==",
    "Bearer {0}",
    "SECRET_KEY={0}",
    "AWS_SECRET_ACCESS_KEY = {0}",
    "MY_SERVICE_KEY={0}",
    '{{"client_secret": "two {0}"}}',
    "password=a@b.org:{0}",
    "hf_{0}MadeUpMadeUpMadeUpMadeUpMade",
    "ghp_{0}MadeUpMadeUpMadeUpMadeUpMadeUp",
    "sk-proj-{0}-made-up-made-up",
    "eyJtYWRlIjoidXAifQ.{0}.made-up",
    "-----BEGIN RSA PRIVATE KEY-----\n{0}",
    "{0}.example.org:443",
    "{0}-17:29500",
    "{0}:8080",
]
# These are known from the metadata.
HOST, USER = "Zorblat-17.quuxnet.example", "wibblesworth"
KNOWN = [HOST, HOST.upper(), "zorblat_17", "quuxnet.example", USER, USER.title() + "Net", f"x_{USER.upper()}2"]
FIELDS = [
    *("range", "op", "kernel", "call", "overhead", "frame_file", "frame_function", "module_frame", "thread"),
    *("value", "type", "dims", "strides", "argument", "group", "collective", "grid", "device", "runtime_version"),
    *("key", "version", "version_name", "refusal", "optimizer", "work", "module_path", "module_type", "source"),
    *("library_source", "captured_name", "captured_input", "generation"),
    *("setting", "setting_name", "call_kind", "call_class", "call_file", "call_library", "call_value", "dataset"),
]


def planted(texts):
    """A trace with `texts[field]` in each field, and a harmless word in the others."""
    text = dict.fromkeys(FIELDS, "plain") | texts
    sdpa = {"query": [1], "key": [1], "dtype": "bf16", "causal": False, "masked": False, "enabled": []}
    captured = [text["captured_name"], -1, -1, True, -1, 0, ["[[]]", '[""]', json.dumps([text["captured_input"]])]]
    recording = {
        "version": 1,
        "versions": {"torch": text["version"], text["version_name"]: "1"},
        "sdpa": [sdpa | {"refused": {"sdpa-flash": text["refusal"]}}],
        "parameters": [{"optimizer": text["optimizer"], "dtype": "fp32", "tensors": 1, "elements": 1}],
        "left_out": [{"work": "evaluation", "steps": 1}],
        "in_every_step": [],
        "steps_from": text["work"],
        "generation": text["generation"],
        "origins": {
            "modules": [[text["module_path"], text["module_type"]]],
            "sites": [[0, text["source"] + ":3", text["library_source"] + ":4"]],
            "op_ids": [7],
            "op_sites": [0],
        },
        "settings": {"matmul_precision": text["setting"], text["setting_name"]: True},
        "calls": [
            {"kind": text["call_kind"], "name": text["call_class"], "stack": [[text["call_file"], 3]]},
            {"kind": "loader", "library": text["call_library"], "values": {"a": text["call_value"]}},
            {"kind": "loader", "values": {"dataset": text["dataset"]}},
        ],
        "graphs": [{"ops": [captured], "work_ops": [0], "launch_ids": [1]}],
    }
    top = {"traceattn": recording, "host_name": HOST, "traceName": f"/home/{USER}/t.json", text["key"]: 1}
    paper = Paper(**top, cuda_runtime_version=text["runtime_version"]).step(0, 100).sdpa(1, 10, 20)
    paper.top_level["deviceProperties"][0]["name"] = text["device"]
    paper.span("python_function", f"{text['frame_file']}/train.py(3): {text['frame_function']}", 10, 40)
    paper.span("python_function", f"nn.Module: {text['module_frame']}_0", 11, 30).range(text["range"], 12, 20)
    arguments = {
        "Input Dims": [[2], text["dims"]],
        "Input type": ["float", text["type"]],
        "Concrete Inputs": ["", text["value"]],
        "Input Strides": [[1], [text["strides"]]],
    }
    paper.span("cpu_op", text["op"], 13, 10, **arguments, **{"External id": 7, "note": text["argument"]})
    paper.call(text["call"], 14, 2).work(f"void kernel<{text['kernel']}>(int)", 40, 30)
    paper.events[-1]["args"] |= {
        "grid": [1, text["grid"]],
        "Collective name": text["collective"],
        "Process Group Name": text["group"],
    }
    return paper.span("overhead", text["overhead"], 60, 1, text["thread"])


def shared_text(report, *, neutral=False):
    names = names_for([report._study.timeline.trace], [], neutral=neutral)
    excerpt = take_excerpt(report._study, 1, names)
    return trace_json(excerpt.trace, excerpt.marks).decode() + "\n".join(excerpt.removed)


identities = st.one_of(st.sampled_from(SELF_EVIDENT).map(lambda form: form.format("xyzzyq")), st.sampled_from(KNOWN))
in_context = st.tuples(
    st.sampled_from(["", "load ", "path=", "(", "'"]), identities, st.sampled_from(["", " now", ")"])
)


@settings(max_examples=20)
@given(st.fixed_dictionaries(dict.fromkeys(FIELDS, in_context.map("".join))))
def test_no_planted_identity_is_left(texts):
    # The header keeps only the start of a version, and half a path cannot be recognised.
    texts["runtime_version"] = texts["runtime_version"] if len(texts["runtime_version"]) <= 40 else "1"
    report = planted(texts).load()
    assert report._study.timeline.trace.header.recording is not None
    shared = shared_text(report).lower()
    assert [word for word in ("xyzzyq", "zorblat", "quuxnet", USER) if word in shared] == []


@pytest.mark.parametrize("form", SELF_EVIDENT)
def test_each_form_alone_in_a_range(form):
    assert "xyzzyq" not in shared_text(planted({"range": "load " + form.format("xyzzyq")}).load())


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("password=123", "[secret]"),
        ("HF_TOKEN=123", "HF_[secret]"),
        ("AKIA" + "MADEUP0123456789", "[secret]"),
        ("0123456789abcdef0123456789abcdef01234567", "[secret]"),
        ("aB3dE/f6Hi9Kl+mN2pQ5sT8vW1yZ4bC7eF0hJ3kL", "[secret]"),
        ("01234567-89ab-cdef-0123-456789abcdef", "[secret]"),
        ("2001:db8::17", "[url]"),
        ("2001:0db8:0000:0000:0000:ff00:0042:8329", "[url]"),
        ("[fd00:db8::1]:29500", "[[url]]:29500"),
        ("fe80::1ff:fe23:4567:890a%eth0", "[url]"),
        ("192.0.2.17:29500.", "[url]."),
        ("ip-192-0-2-17", "[url]"),
    ],
)
def test_keys_and_addresses_that_hold_no_word(text, shown):
    assert json.dumps(f"use {shown} now") in shared_text(planted({"range": f"use {text} now"}).load())


@given(st.integers(), st.integers(32, 90))
def test_a_key_of_an_unknown_issuer_is_found_by_its_look(seed, length):
    key = "".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=length))
    assert without_random_words(f"login new_{key} done") == "login [secret] done"


def test_what_names_nobody_stays():
    ranges = ["train/forward", "q@k.transpose", "attn@value", "(a+b)/c", "a / b", "tokens=4096", "layers/0/attn.proj"]
    ranges += ["eos_token=2", "project_key: forward", "step:1000", "seq_len:4096", "layer:12", "train.py:1042"]
    ranges += ["c10d::add", "x[1::2]", "2024:12:30", "hf_forward", "per_token::quantise", "layers/0/a/1/b/2/mlp/fc1"]
    ranges += ["Qwen2VLRotaryEmbeddingForward", "## Call CompiledFxGraph f3k2j4h5g6d7s8a9q1w2e3r4t5y6u7i8 ##"]
    paper = simulate([("attention", 20, 100)])
    for number, name in enumerate(ranges):
        paper.range(name, number, 1)
    shared = shared_text(paper.load())
    assert [name for name in ranges if json.dumps(name) not in shared] == []
    assert not any(word in shared for word in ("URLs", "e-mail", "paths", "user or host"))


@pytest.mark.parametrize("user", ["max", "adam", "pytorch_flash"])
def test_a_user_named_like_one_of_torchs_words_changes_no_figure(user):
    paper = simulate([("attention", 20, 100)], traceName=f"/home/{user}/t.json")
    paper.op("aten::max", 12, 1).range("Optimizer.step#Adam.step", 14, 1)
    report = paper.load()
    names = names_for([report._study.timeline.trace], [], neutral=False)
    kept = take_excerpt(report._study, 1, names).trace.events.names
    assert {"aten::max", "Optimizer.step#Adam.step", FLASH_FORWARD} <= set(kept)
    assert len(names.left_in) == 1


def test_neutral_names_hide_the_model_and_keep_the_figures(loaded, tmp_path, no_html):
    original = loaded("preprocess")
    archive = sharing.share(original, output=tmp_path / "bug.zip", neutral_names=True)
    with zipfile.ZipFile(archive) as opened:
        text = gzip.decompress(opened.read("trace.json.gz")).decode() + opened.read("report.md").decode()
    before, after = original.to_dict(), traceattn.load(archive).to_dict()
    assert "augment_clips" in json.dumps(before)
    assert "augment_clips" not in text
    assert after["budget_ms"] == before["budget_ms"]
    assert [one["code"] for one in after["findings"]] == [one["code"] for one in before["findings"]]
    assert [one["device_ms"] for one in after["module_types"]] == [one["device_ms"] for one in before["module_types"]]


def test_neutral_names_reach_ranges_and_the_recording():
    words = {field: f"Acme{field}" for field in ("module_frame", "module_type", "frame_function", "captured_name")}
    words |= {"module_path": "acme.3.acme_mlp", "source": "acme.py", "range": "acme get_batch"}
    shared = shared_text(planted(words).load(), neutral=True)
    assert "acme" not in shared.lower()
    assert '"data loading: range' in shared
    assert '"part1.3.part2"' in shared


def test_neutral_names_reach_what_the_script_builds():
    words = {"call_class": "XyzzyNet", "call_file": "xyzzy.py", "dataset": "XyzzyScans"}
    assert shared_text(planted(words).load()).lower().count("xyzzy") == 3
    assert "xyzzy" not in shared_text(planted(words).load(), neutral=True).lower()


def test_neutral_names_reach_optimizers_and_autograd_functions():
    engine = "autograd::engine::evaluate_function: "
    own = ["AcmeFn", "AcmeFnBackward", f"{engine}AcmeFnBackward", "_acme", "_acmeBackward", "AcmeInference"]
    own.append("torch::autograd::CppNode<acme::Fn>")
    known = ["MmBackward0", f"{engine}MmBackward0", "CompiledFunctionBackward", "FlashAttnFunc", "record_param_comms"]
    known += ["FlashAttnFuncBackward", "torch::autograd::AccumulateGrad", "triton_poi_fused_0"]
    paper = planted({"optimizer": "AcmeLion", "range": "Optimizer.step#AcmeLion.step"})
    for number, name in enumerate(own + known):
        paper.op(name, 70 + number, 0.5)
    paper.range("Optimizer.zero_grad#AcmeLion.zero_grad", 90, 1).range("Optimizer.step#AdamW.step", 92, 1)
    shared = shared_text(paper.load(), neutral=True)
    assert "acme" not in shared.lower()
    renamed = ["Function1", "Function1Backward", f"{engine}Function1Backward", "Optimizer1"]
    renamed += ["Optimizer.step#Optimizer1.step", "Optimizer.step#AdamW.step"]
    assert [name for name in known + renamed if json.dumps(name) not in shared] == []


def strings_in(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return {text for one in value for text in strings_in(one)}
    return {value} if isinstance(value, str) else set()


def texts_in(archive):
    """Every key and string of its trace, read without traceattn; and the end of its report.md."""
    with zipfile.ZipFile(archive) as opened:
        trace = json.loads(gzip.decompress(opened.read("trace.json.gz")))
        return strings_in(trace), opened.read("report.md").decode().partition(HEADING)[2]


# Made-up words among characters that mean something in JSON, Markdown, C++ or a terminal.
PIECES = ["zq", "Zq7", "zq_é", " ", "```", "\n", "\x1b", "\u202e", '"', "<", ">", "::", ",", "(", ".", "=", "z" * 130]


@settings(max_examples=25)
@given(st.fixed_dictionaries(dict.fromkeys(FIELDS, st.lists(st.sampled_from(PIECES), max_size=5))), st.booleans())
def test_all_the_users_text_that_is_left_is_listed(tmp_path_factory, pieces, neutral):
    planted_texts = {field: f"zq{number}x" + "".join(pieces[field]) for number, field in enumerate(FIELDS)}
    with patch.object(traceattn.Report, "_figures", lambda _: []):
        archive = sharing.share(
            planted(planted_texts).load(), output=tmp_path_factory.mktemp("share"), neutral_names=neutral
        )
    texts, listed = texts_in(archive)
    users = [text for text in texts if "zq" in text.lower()]
    assert len(users) > 5
    for text in users:
        is_template = text.startswith("void kernel<")
        for part in re.split("::|[<>(), ]", text) if is_template else [text]:
            assert part.replace("\n", r"\n").replace("\x1b", r"\x1b").replace("\u202e", r"\u202e") in listed
    with zipfile.ZipFile(archive) as opened:
        others = b"".join(opened.read(name) for name in opened.namelist() if not name.endswith(".gz")).decode()
    assert set(re.findall(r"zq\d+x", others)) <= set(re.findall(r"zq\d+x", listed))


def test_every_word_in_a_real_traces_names_is_listed(loaded, tmp_path, no_html):
    texts, listed = texts_in(sharing.share(loaded("preprocess"), output=tmp_path))
    names = set(loaded("preprocess")._study.timeline.events.names)
    words = {word for text in texts & names for word in re.findall(r"[A-Za-z_]\w*", text)}
    assert len(words) > 200
    assert words - set(re.findall(r"[A-Za-z_]\w*", listed)) == set()
    assert "augment_clips" in listed


def test_no_name_can_end_the_lists_code_block():
    trace = planted({"range": "````"}).load()._study.timeline.trace
    assert re.search(r"\n`````text\nProfilerStep#\d+\n````\nplain\n`````\n", listing([trace], []))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("mail jo@example.org now", "mail [e-mail] now"),
        ("get https://jo:pw@example.org/x", "get [url]"),
        ("get https://example.org/x?token=1", "get [url]"),
        ("get https://example.org/hooks/a1b2c3d4e5f6a7b8c9", "get [url]"),
        ("get s3://bucket/shard", "get s3://bucket/shard"),
        ("node-1.example_42.1700000000.pt.trace.json.gz", "host_42.1700000000.pt.trace.json.gz"),
        ("q@k.T", "q@k.T"),
    ],
)
def test_what_a_plain_report_hides(text, shown):
    assert without_secrets(text) == shown


def test_no_format_holds_the_host_an_address_or_a_token(tmp_path):
    paper = Paper().step(0, 100).sdpa(1, 10, 20).range("for xyzzyq@example.org --hf-token xyzzyq", 20, 30)
    paper.op("get https://example.org/?key=xyzzyq", 21, 5).launch("gemm xyzzyq@example.org", 22, 40, 30)
    paths = [paper.save(tmp_path / folder / "zorblat_42.1700000000.pt.trace.json") for folder in "abc"]
    for result in (traceattn.load(paths[0]), traceattn.compare(*paths[:2]), traceattn.compare(*paths)):
        for format in ("text", "markdown", "json", "html"):
            text = result.render(format, details=True)
            assert [word for word in ("xyzzyq", "zorblat") if word in text] == [], format
