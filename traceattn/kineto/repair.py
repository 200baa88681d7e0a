"""Mending the JSON that Kineto writes by hand, one event at a time."""

import json
import re

_NEXT_KEY = r'"(?:pid|tid|ph|ts|dur|cat|args|id|s|bp)"\s*:'
# A name may hold anything, so it ends only where another key of the event begins.
_NAME = re.compile(rf'("name"\s*:\s*)"(.*?)"(?=\s*,\s*{_NEXT_KEY}|[\s}}]*\Z)', re.S)
_STRING = r'"(?:[^"\\]|\\.)*"'
_STRING_END = r"""(?=\s*(?::|[}\]]|,[\s,]*(?:["{\[}\]\d-]|true|false|null)))"""
_TOKEN = re.compile(
    rf'(?P<string>{_STRING}{_STRING_END}|".*?"{_STRING_END})'
    r"|(?P<bare>[^\s\",:{}\[\]][^\",:{}\[\]\n]*)"
    r"|(?P<no_value>:(?=\s*[,}]))"
    r"|(?P<open_comma>[{\[]\s*,[\s,]*)"
    r"|(?P<comma>,[\s,]*(?=[}\]])|,(?=\s*,))",
    re.S,
)
_LITERAL = re.compile(r"(-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?|true|false|null)\s*")
_CLEAN_TEXT = re.compile(r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4})*')

# The patterns backtrack, so they are kept away from text far longer than any real event.
MAX_REPAIR_BYTES = 32 << 10


def _quoted(text: str) -> str:
    return f'"{text}"' if _CLEAN_TEXT.fullmatch(text) else json.dumps(text, ensure_ascii=False)


def _mend_token(token: re.Match[str]) -> str:
    text = token[0]
    if token.lastgroup == "string":
        return _quoted(text[1:-1])
    if token.lastgroup == "bare":
        return text if _LITERAL.fullmatch(text) else "null"
    return {"no_value": ":null", "open_comma": text[0], "comma": ""}[token.lastgroup or ""]


def mend_name(event: bytes) -> bytes:
    """Escape the event's name: bare quotes, backslashes, control bytes and invalid UTF-8."""
    text = event.decode("utf-8", "replace")
    return _NAME.sub(lambda match: match[1] + _quoted(match[2]), text, count=1).encode()


def mend_tokens(event: bytes) -> bytes:
    """Escape the other strings, turn bare words (inf, nan, N/A, 0x7f) into null and drop stray commas."""
    return _TOKEN.sub(_mend_token, event.decode("utf-8", "replace")).encode()
