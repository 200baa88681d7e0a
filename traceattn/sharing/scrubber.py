"""Taking what could name a person or a machine out of one piece of text."""

import re
from collections import defaultdict

from traceattn.quantities import counted
from traceattn.trace.events import numbering
from traceattn.trace.privacy import HIDDEN_ADDRESS, HIDDEN_SECRET, HIDDEN_URL, URL, without_credentials, without_secrets

HIDDEN_NAME = "redacted"
_KINDS = {
    HIDDEN_URL: "URLs, IP addresses or hosts with a port",
    HIDDEN_ADDRESS: "e-mail addresses or logins",
    HIDDEN_SECRET: "tokens or passwords",
}

_SOURCE_SUFFIXES = "py|cu|cuh|h|hpp|c|cc|cpp"
_DATA_SUFFIXES = (
    "jsonl?|ya?ml|txt|csv|log|pth?|bin|ckpt|safetensors|np[yz]|pkl|h5|parquet|arrow|tar|gz|zip|jpe?g|png|so"
)
_ABSOLUTE = (
    r"(?<![\w)>\]./\\])(?:\.\.?|[A-Za-z]:)?[/\\]{1,4}(?=[^\s/\\])"  # but not the division in `(a+b)/c` or `a / b`
    r"|(?<![\w:])~(?=[^\W\d]|[/\\])"
    r"|[/\\](?i:home|users|scratch|root|mnt|tmp|nfs|lustre|gpfs|fsx)\w{0,20}[/\\]"
)
# A range may be called `train/forward`, so only a file's suffix tells a relative path.
_RELATIVE = rf"(?<![^\s(])[^\s(/\\]{{1,255}}[/\\](?=.{{0,1000}}?\.(?:{_SOURCE_SUFFIXES}|{_DATA_SUFFIXES})\b)"
_ABSOLUTE_START, _ANY_START = re.compile(_ABSOLUTE), re.compile(f"{_ABSOLUTE}|{_RELATIVE}")
_BEFORE_SOURCE_FILE = re.compile(rf"[/\\](?=[\w.-]{{1,100}}\.(?:{_SOURCE_SUFFIXES})\b(?![/\\.]))")
# As for ssh, with a password or without; but not the product in `attn@value`.
_LOGIN = re.compile(r"(?<![\w.:+-])[\w.:+-]{3,}@(?!(?:key|value|weight)s?\b)[\w.-]{3,}")
_PORT = r"(?::\d{1,5}\b)?"
_IPV4 = rf"(?<!\w)(?<!\d\.)(?:(?:\d{{1,3}}\.){{3}}|ip-(?:\d{{1,3}}-){{3}})\d{{1,3}}(?!\w|\.\d){_PORT}"
# An address that names a machine begins with 2, 3 or f, which tells it from `c10d::add` and `x[1::2]`. It has either
# `::` or eight groups, which tells it from a date.
_IPV6 = (
    r"(?<![^\W_])(?:[23][0-9a-f]{3}|f[c-f][0-9a-f]\d|64(?=:ff9b))(?=(?::[0-9a-f]{1,4}){0,6}::|(?::[0-9a-f]{1,4}){7})"
    r"(?::[0-9a-f]{0,5}){2,8}(?![^\W_])(?:%\w{1,20})?"
)
# The number after a source file is a line, and after these words a count, as in `step:1000`.
_NO_HOST = (
    rf"[\w.-]*\.(?:{_SOURCE_SUFFIXES}|inl|cxx|hip|pyx|ipynb):"
    r"|(?:\w*_)?(?:(?:micro)?(?:step|batch)|iter(?:ation)?|epoch|seq|(?:seq)?len(?:gth)?|size|dim|token|line|rank|id)s?:"
)
_HOST_AND_PORT = (
    rf"(?<![\w.-])(?!{_NO_HOST})"
    r"(?:[\w-]{1,63}(?:\.[\w-]{1,63}){0,8}\.[a-z][\w-]{1,62}:\d{2,5}|[a-z][\w-]{1,62}:(?:\d{4,5}|22|80|443))(?!\w|\.\d)"
)
_NETWORK_ADDRESS = re.compile(f"{_IPV4}|{_IPV6}|{_HOST_AND_PORT}", re.IGNORECASE)


class Scrubber:
    """One for all the traces of an archive, so that a path gets the same stand-in in each."""

    def __init__(self, identities: re.Pattern[str]) -> None:
        self._identities = identities
        self._path_numbers = numbering()
        self._changed: defaultdict[str, set[str]] = defaultdict(set)  # what was taken out, and of which texts

    def note(self, what: str, text: str) -> None:
        self._changed[what].add(text)

    def take_notes(self) -> list[str]:
        """What has been taken out since the last call: kinds and counts, never the values."""
        notes = [f"{what}, in {counted(len(texts), 'name')}" for what, texts in sorted(self._changed.items())]
        self._changed.clear()
        return notes

    def __call__(self, text: str) -> str:
        return self.without_identities(self.without_locations(text))

    def without_locations(self, text: str, *, keep_relative_paths: bool = False, is_version: bool = False) -> str:
        """Without addresses, secrets and paths."""
        # Credentials go first, since a password may hold what looks like an address.
        cleaned = URL.sub(HIDDEN_URL, without_secrets(without_credentials(text)))
        cleaned = _LOGIN.sub(HIDDEN_ADDRESS, cleaned)
        cleaned = cleaned if is_version else _NETWORK_ADDRESS.sub(HIDDEN_URL, cleaned)
        for mark, what in _KINDS.items():
            if mark in cleaned:
                self.note(what, text)
        if re.search(r"[/\\~]", cleaned):
            with_paths, cleaned = (
                cleaned,
                self._without_paths(cleaned, _ABSOLUTE_START if keep_relative_paths else _ANY_START),
            )
            if cleaned != with_paths:
                self.note("paths or their folders", text)
        return cleaned

    def names_someone(self, text: str) -> bool:
        return self._identities.search(text) is not None

    def with_identities_hidden(self, text: str) -> str:
        """As `without_identities`, but only to look at: it takes no note."""
        return self._identities.sub(HIDDEN_NAME, text)

    def without_identities(self, text: str) -> str:
        if self.names_someone(text):
            self.note("user or host names", text)
        return self.with_identities_hidden(text)

    def _without_paths(self, text: str, path_start: re.Pattern[str]) -> str:
        """A folder's name can hold anything, spaces too. So a path runs to a source file, or else to the text's end."""
        kept, position = [], 0
        while start := path_start.search(text, position):
            kept.append(text[position : start.start()])
            source_file = _BEFORE_SOURCE_FILE.search(text, start.start())
            if source_file is None:
                return "".join([*kept, f"[path {self._path_numbers[text[start.start() :]] + 1}]"])
            position = source_file.end()
        return "".join([*kept, text[position:]])
