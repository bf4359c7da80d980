"""Takes passwords and keys out of a value, before it is written anywhere.

A secret is known by its name (``api_key``), by its place in an address (``bob:pw@host``), or by the
form that its issuer gives it (``hf_…``). Names count in dicts, in command lines, and in text such
as a repr or an error message.
"""

from __future__ import annotations

import functools
import re
import socket
from collections.abc import Collection, Mapping
from typing import Any

HIDDEN = "***"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These four are matched against a name's words, in lower case and joined by spaces.
_PASSWORD_NAME = re.compile(r"(pass ?(word|wd|phrase|code)|\bpwd?)$")
_SECRET_NAME = re.compile(
    r"pass ?(word|wd|phrase|code)|credential|authorization"
    r"|(api|secret|access|private|auth|account|licen[cs]e|encryption|signing|subscription) ?key"
    r"|(api|access|auth|bearer|refresh) ?token"
    r"|(token|secrets?| pass|\b(pwd?|auth|bearer|cookies?|creds|webhook( url)?))$"
)
_HARMLESS_NAME = re.compile(
    r"\b(pad|padding|eos|bos|eot|unk|sep|cls|mask|stop|start|end|special|image|action|next|per)"
    r" token$|\b(forward|backward|single|first|second|multi|render|low|high|band) pass$"
)
# Under a name such as reward_key or secret_word, only a value that looks random is a secret.
_DOUBTFUL_NAME = re.compile(r"\b(key|secret|token)\b")
_RANDOM_TEXT = re.compile(r"(?=.*\d.*\d)(?=.*[A-Za-z0-9]{16})[\w+/=-]{16,512}")

_ISSUED_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*-----)?"
    r"|(?<![\w-])(?:sk-(?=[\w-]*[A-Za-z0-9]{16})[\w-]{20,}|hf_[A-Za-z0-9]{30,}|wandb_v1_\w{30,}"
    r"|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|(?<=\b[Bb]earer )[\w.~+/=-]{8,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=discord\.com/api/webhooks/)[\w/-]+"
)
# A password may have an "@" or a "/" that nobody escaped, so it reaches to the last "@".
_IN_ADDRESS = re.compile(
    r"""(?P<before>://[^\s:/'"]{0,256}:)(?!\d+[/?])"""
    r"""(?:(?!://|['"][,:)\]}])\S){1,512}(?=@)"""
    r"""|(?P<web>https?://)[^\s:/@'"]{1,512}(?=@(?![^\s:/@]{1,256}:\S{1,512}@))"""
    r"""|(?P<bare>(?<![^\s='"(])(?!mailto:)[\w.-]{1,64}:)[^\s/'"]{1,512}(?=@(?!sha256:)[\w\[])"""
    r"""|(?P<query>[?&](?i:key|sig|[\w-]{0,32}signature)=)[^\s&#'"]+"""
)
# What comes before a value: `--name `, `name=`, `'name': `, `name: ` as YAML and HTTP have it, or
# `|name|` as a table in Markdown has it. A colon in the middle of a sentence names nothing.
_NAME_IN_TEXT = re.compile(
    r"(?<![\w.-])(?:--(?P<flag>[\w.-]+) +(?!-)|(?P<keyword>[\w.-]+)(?: {1,8}= *|=)(?!=))"
    r"""|['"](?P<quoted>[\w .-]+)\\?['"] {0,8}: *"""
    r"""|(?:^|[{,'"])[ \t-]{0,40}(?P<heading>\w[\w.-]*): +"""
    r"|^\| ?(?P<cell>[\w.-]+) *\| *",
    re.MULTILINE,
)
_VALUE_IN_TEXT = re.compile(
    r"""b?(?P<quote>\\?['"])(?P<quoted>(?:\\.|[^\\\n])*?)(?:(?P=quote)|\\?(?=\n|\Z))"""
    r"""|[(\[{](?P<bracketed>[^()\[\]{}\n]*)[)\]}]"""
    r"""|(?P<bare>(?:(?:Basic|Bearer|Token) )?[^\s,;&|'"()\[\]{}]+)(?P<call>\([^()\n]*\))?"""
)
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")

_HOST_NAME = re.compile(r"\b(host|(host|node) ?name|node ?list|master addr)$")
_ROOT = r"(?:/|[A-Za-z]:[\\/]|\\\\)(?=[\\/]?[\w.])"
# A path may have spaces only where something shows its end: it is the whole text, or in quotes.
_ABSOLUTE_PATH = re.compile(
    rf"""(?:^|(?<=['"])){_ROOT}(?:(?! [/-])[^'"\n:,;]){{1,4096}}(?=['"]|\Z)"""
    rf"""|(?:(?<![^\s=(\[{{,;'"`])|(?<=:)(?!//)|(?<=://)(?=/)){_ROOT}[^\s'"`,;:)\]}}]+"""
)


def without_secrets(value: Any) -> Any:
    """A copy of a text or of nested dicts, lists and tuples, with ``HIDDEN`` for each secret.

    The structure stays, values of other types are returned as they are, and a second call changes
    nothing more.
    """
    return _cleaned(value, "")


def without_places(value: Any, hosts: Collection[str] = ()) -> Any:
    """A copy of a value that is to be shared, with no secret, host name or absolute path.

    A path keeps its last part. ``hosts`` are the machines to hide besides this one.
    """
    full_names = {socket.gethostname(), *hosts}
    names = sorted({*full_names, *(name.partition(".")[0] for name in full_names)} - {""})
    host = re.compile(
        rf"(?<![^\W_])({'|'.join(map(re.escape, reversed(names)))})(\.[a-z][a-z\d.-]*)?(?![^\W_])",
    )

    def cleaned(item: Any, name: str) -> Any:
        if isinstance(item, Mapping):
            return {
                _without_paths(key) if isinstance(key, str) else key: cleaned(inner, str(key))
                for key, inner in item.items()
            }
        if isinstance(item, list | tuple):
            items = [cleaned(inner, name) for inner in item]
            return items if isinstance(item, list) else tuple(items)
        if not isinstance(item, str) or not item:
            return item
        return HIDDEN if _HOST_NAME.search(_words(name)) else host.sub(HIDDEN, _without_paths(item))

    return cleaned(without_secrets(value), "")


def _without_paths(text: str) -> str:
    def shortened(path: re.Match[str]) -> str:
        parts = re.findall(r"[^/\\]+", re.sub("^[A-Za-z]:", "", path[0]))
        return f"{HIDDEN}/{parts[-1]}" if len(parts) > 2 else HIDDEN  # /home/bob is all private.

    return _ABSOLUTE_PATH.sub(shortened, text)


def _cleaned(value: Any, name: str) -> Any:
    """Hide the secrets in a value. ``name`` is its own, or that of a secret container above it."""
    if value is None or isinstance(value, bool | float):
        return value
    if isinstance(value, str):
        return HIDDEN if _is_secret(name, value) else _cleaned_text(value)
    inherited = name if _names_secret(name) else ""
    if isinstance(value, Mapping):
        return {
            _cleaned(key, ""): _cleaned(item, inherited or str(key)) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", [name] * len(value))  # As a named tuple has.
        items = [_cleaned(item, inherited or own) for item, own in zip(value, names, strict=True)]
        for position, previous in enumerate(value[:-1], start=1):
            # An item names the next in a command line, and in a pair such as ("Authorization", …).
            is_name = isinstance(previous, str) and (len(value) == 2 or _FLAG.fullmatch(previous))
            if is_name and not _FLAG.fullmatch(str(value[position])):
                items[position] = _cleaned(items[position], previous)
        return items if isinstance(value, list) else tuple(items)
    if type(value) is int and inherited and _is_secret_number(name, str(value)):
        return HIDDEN
    return value


@functools.lru_cache(4096)
def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


@functools.lru_cache(4096)
def _names_secret(name: str) -> bool:
    words = _words(name)
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def _is_secret(name: str, text: str) -> bool:
    if not name or not text:
        return False
    is_random = _DOUBTFUL_NAME.search(_words(name)) and _RANDOM_TEXT.fullmatch(text)
    return _names_secret(name) or bool(is_random)


def _is_secret_number(name: str, digits: str) -> bool:
    """Whether a number is a secret. A short one under a name such as "token" is only an index."""
    is_long = digits.isdecimal() and len(digits) >= 8
    return bool(_PASSWORD_NAME.search(_words(name))) or (is_long and _names_secret(name))


def _cleaned_text(text: str) -> str:
    """Every shard's header has the same short texts, so the results for those are remembered."""
    return _scanned(text) if len(text) < 256 else _scanned.__wrapped__(text)


@functools.lru_cache(4096)
def _scanned(text: str) -> str:
    text = _ISSUED_KEY.sub(HIDDEN, text)
    text = _IN_ADDRESS.sub(lambda match: match[match.lastgroup or 0] + HIDDEN, text)
    pieces, copied_until = [], 0
    for named in _NAME_IN_TEXT.finditer(text):
        name = named[named.lastgroup or 0]
        may_be_secret = _names_secret(name) or _DOUBTFUL_NAME.search(_words(name))
        if named.start() < copied_until or not may_be_secret:
            continue
        # The bound keeps the time linear, since most values under a doubtful name are passed over.
        end = len(text) if _names_secret(name) else named.end() + 512
        if not (value := _VALUE_IN_TEXT.match(text, named.end(), end)):
            continue
        part = next(part for part in ("quoted", "bracketed", "bare") if value[part] is not None)
        if part == "bare" and value[part] in ("None", "True", "False", "null", "true", "false"):
            continue
        is_number = part == "bare" and _NUMBER.fullmatch(value[part])
        if _is_secret_number(name, value[part]) if is_number else _is_secret(name, value[part]):
            pieces += [text[copied_until : value.start(part)], HIDDEN]
            copied_until = value.end() if value["call"] else value.end(part)
    return "".join(pieces) + text[copied_until:]
