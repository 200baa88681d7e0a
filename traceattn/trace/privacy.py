"""What no report shows, since reports get pasted in public: e-mail addresses, hosts, tokens, keys and passwords.

Scanners such as detect-secrets are made for source code, where a value stands in quotes. They miss flags, headers and
bare assignments, which is how secrets get into the name of a range. So the patterns here are our own.
"""

import re
from dataclasses import replace
from typing import TypeVar

from traceattn.trace.events import Kind
from traceattn.trace.reader import Trace
from traceattn.trace.texts import map_shown_texts, map_strings, with_names

HIDDEN_SECRET = "[secret]"

_LABEL = (
    r"(?:(?:secret|passw(?:or)?d|passphrase|credential)\w{0,30}|(?:token|pwd|cookie|(?<![a-z])auth)(?:_\d{1,3})?"
    # A `key` alone is attention's, so it counts only after these words or in the name of an environment variable.
    r"|(?:api|app|access|account|auth|private|secret|license|signing|encryption|ssh|aws|hf|openai|wandb)[_ -]?key"
    r"(?:[_-]?id)?|(?-i:_KEY|_PASS|_PAT)|authorization)"
)
_SCHEME = r"(?:bearer|basic|token|digest)\s{1,9}"
_VALUE = r"""(?:"[^"]*"|'[^']*'|\S+)"""
_TOKEN_ID = r"(?<!hf_)(?<!hf-)(?<!api_)(?<!auth_)(?<!access_)token ?[=:] ?\d{1,6}\b(?![\w-])"  # as in `eos_token=2`
_LABELLED = re.compile(
    rf"""(?!{_TOKEN_ID}){_LABEL}["']?\s{{0,9}}(?:=>?|:(?!:))\s{{0,9}}(?:{_SCHEME})?{_VALUE}"""  # but no C++ scope
    rf"""|(?<![\w-])--?[\w-]{{0,40}}(?:{_LABEL}|key|(?<=-)pass)["',]{{0,2}}\s{{1,9}}{_VALUE}"""  # a flag
    rf"|(?<![a-z])(?:bearer|passw(?:or)?d(?: is)?)\s{{1,9}}{_VALUE}",
    re.IGNORECASE,
)
# The prefixes that the issuers give their keys so that they can be found.
_ISSUED = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?:hf|api_org|gh[pousr]|npm|gsk|r8|[rs]k_(?:live|test))_[A-Za-z0-9]{16,}"
    r"|(?:github_pat_|wandb_v1_|glpat-|sk-|xox[a-z]-|xai-|nvapi-|pypi-|AIza|ya29\.)[\w-]{16,}"
    r"|(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{12,}"
    r"|eyJ[\w=-]{8,}[\w=.-]*"  # a JSON web token, or any other JSON in base 64
    r")|-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?s:.*)"
)

# Any other key is a long run of characters that makes no words. In a random one the kind of character changes after
# about two, and in a name such as `Qwen2VLRotaryEmbedding` after four or five.
LEAST_KEY_CHARS = 20
MOST_CHARS_PER_PIECE = 3.2
_WORD = re.compile(rf"[\w+/-]{{{LEAST_KEY_CHARS},}}=*")
_RUN = re.compile(rf"[A-Za-z0-9+/]{{{LEAST_KEY_CHARS},}}")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_HEXADECIMAL = re.compile(r"(?i)[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def without_credentials(text: str) -> str:
    return _ISSUED.sub(HIDDEN_SECRET, _LABELLED.sub(HIDDEN_SECRET, text))


def without_random_words(text: str) -> str:
    """Only for what a user wrote: the names of kernels and compiled graphs hold hashes of their own."""
    return _WORD.sub(lambda word: HIDDEN_SECRET if _looks_random(word[0]) else word[0], text)


def _looks_random(word: str) -> bool:
    # Base 64 has slashes, but so has `layers/0/mlp/fc1`, which has no capitals.
    runs = [run for run in _RUN.findall(word) if "/" not in run or not run.islower()]
    is_unreadable = any(len(run) <= MOST_CHARS_PER_PIECE * len(_PIECE.findall(run)) for run in runs)
    return is_unreadable or _HEXADECIMAL.search(word) is not None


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
