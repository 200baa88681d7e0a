"""What no report shows, since reports get pasted in public: e-mail addresses, secrets, and the host."""

import re
from dataclasses import replace
from typing import TypeVar

from traceattn.kineto.events import Kind
from traceattn.kineto.reader import Trace
from traceattn.kineto.texts import map_shown_texts, map_strings, with_names
from traceattn.results.credentials import without_credentials

Record = TypeVar("Record")

HIDDEN_URL, HIDDEN_ADDRESS, HIDDEN_HOST = "[url]", "[e-mail]", "host"

# Each pattern is bounded or starts only where a word does, which keeps a search linear. None takes in JSON's quotes.
URL = re.compile(r"[A-Za-z0-9+]{0,20}://[^\s\"\\]*")
# A user or password, a query, a fragment, or a long word with digits, which can be a key.
_SECRET_IN_URL = re.compile(r"[@?#;=]|(?<![^\W_])(?=[^\W_]*\d)[^\W_]{16}")
# A range can be named after a product of matrices, as in `q@k.transpose`.
_ADDRESS = re.compile(
    r"(?<![\w.+%'-])[\w.+%'-]+@(?:[\w-]+\.)+(?!(?:mT|transpose|permute|weight|view|reshape)\b)[^\W\d_]{2,}"
)
# TensorBoard's handler names each file HOST_PID.TIME.pt.trace.json.
TENSORBOARD_HOST = re.compile(r"(?<![\w.-])[\w.-]+?(?=_\d{1,10}\.\d{1,20}\.pt\.trace)")


def without_secrets(text: str) -> str:
    if "://" in text:
        text = URL.sub(lambda url: HIDDEN_URL if _SECRET_IN_URL.search(url[0]) else url[0], text)
    if "@" in text:
        text = _ADDRESS.sub(HIDDEN_ADDRESS, text)
    if ".pt.trace" in text:
        text = TENSORBOARD_HOST.sub(HIDDEN_HOST, text)
    return text


def showable_trace(trace: Trace) -> Trace:
    """For the analysis, so that no table or chart has a secret, nor a shortened name the half of one."""
    events, names = trace.events, list(trace.events.names)
    # Only a range is named with values of the run. Searching the long names of kernels too would slow every report.
    for number in set(events.name[events.kind == Kind.ANNOTATION].tolist()):
        names[number] = without_credentials(names[number])
    return map_shown_texts(replace(trace, events=with_names(events, names)), without_secrets)


def showable_summary(summary: Record) -> Record:
    """For any result. This covers the names of files, and reports that were saved earlier."""
    return map_strings(summary, without_secrets)
