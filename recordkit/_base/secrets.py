"""Takes passwords and keys out of a value, before it is written anywhere.

A secret is known by its name (``api_key``), by its place in an address (``bob:pw@host``), or by the
form that its issuer gives it (``hf_…``). Names count in dicts, in command lines, and in text such
as a repr or an error message.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These three are matched against a name's words, in lower case and joined by spaces.
_PASSWORD_NAME = re.compile(r"(pass ?(word|wd|phrase|code)|\bpwd?)$")
_SECRET_NAME = re.compile(
    r"pass ?(word|wd|phrase|code)|secret|credential|authorization"
    r"|(api|access|private|auth|account|license|licence|encryption|signing|subscription) ?key"
    r"|(api|access|auth|bearer|refresh) ?token"
    r"|(token|\b(pwd?|pass|auth|bearer|cookies?|creds|netrc|webhook( url)?))$"
)
_HARMLESS_NAME = re.compile(
    r"\b(pad|padding|eos|bos|eot|unk|sep|cls|mask|stop|start|end|special|image|action|next|per)"
    r" token$|\b(forward|backward|single|first|second|multi|render|low|high|band) pass$"
)
# Most names that end in "key" say where a value is, as reward_key does. So the value decides.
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
    r"""(?P<before>://[^\s:/'"]{0,256}:)(?!\d+/)(?:(?!://)[^\s'"]){1,512}(?=@)"""
    r"""|(?P<web>https?://)[^\s:/@'"]{1,512}(?=@)"""
    r"""|(?P<bare>(?<![^\s='"(])(?!mailto:)[\w.-]{1,64}:)[^\s/'"]{1,512}(?=@(?!sha256:)[A-Za-z\d])"""
    r"""|(?P<query>[?&](?i:key|sig|[\w-]{0,32}signature)=)[^\s&#'"]+"""
)
# The name of `name=value`, `'name': value` or `--name value`, and then the value.
_NAME_IN_TEXT = re.compile(
    r"""(?<![\w.-])(?:--(?P<flag>[\w.-]+) +(?!-)|(?P<name>[\w.-]+)\\?['"]? *(?:=(?!=)|:(?!//)) *)"""
)
_VALUE_IN_TEXT = re.compile(
    r"""b?(?P<quote>\\?['"])(?P<quoted>(?:\\.|[^\\\n])*?)(?P=quote)"""
    r"""|[(\[{](?P<bracketed>[^()\[\]{}\n]*)[)\]}]"""
    r"""|(?P<bare>(?:(?:Basic|Bearer|Token) )?[^\s,;&'"()\[\]{}]+)(?P<call>\([^()\n]*\))?"""
)
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")


def without_secrets(value: Any) -> Any:
    """A copy of a text or of nested dicts, lists and tuples, with ``HIDDEN`` for each secret.

    The structure stays, values of other types are returned as they are, and a second call changes
    nothing more.
    """
    return _cleaned(value, "")


def _cleaned(value: Any, name: str) -> Any:
    """``name`` is that of the value, or of a container above it that is named as a secret."""
    if isinstance(value, Mapping):
        inherited = name if _names_secret(name) else ""
        return {
            _cleaned(key, ""): _cleaned(item, inherited or str(key)) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [_cleaned(item, name) for item in value]
        for position, before in enumerate(value[:-1], start=1):
            # A command line, or a pair such as ("Authorization", …).
            is_name = isinstance(before, str) and (len(value) == 2 or _FLAG.fullmatch(before))
            if is_name and not _FLAG.fullmatch(str(value[position])):
                items[position] = _cleaned(items[position], before)
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str):
        return HIDDEN if _is_secret(name, value) else _cleaned_text(value)
    if type(value) is int and name and _PASSWORD_NAME.search(_words(name)):
        return HIDDEN
    return value


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def _names_secret(name: str) -> bool:
    words = _words(name)
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def _is_secret(name: str, text: str) -> bool:
    if not name or not text:
        return False
    return _names_secret(name) or bool(
        _words(name).endswith("key") and _RANDOM_TEXT.fullmatch(text)
    )


def _cleaned_text(text: str) -> str:
    text = _ISSUED_KEY.sub(HIDDEN, text)
    text = _IN_ADDRESS.sub(lambda match: match[match.lastgroup or 0] + HIDDEN, text)
    pieces, copied = [], 0
    for named in _NAME_IN_TEXT.finditer(text):
        name = named["flag"] or named["name"]
        may_be_secret = _names_secret(name) or _words(name).endswith("key")
        if named.start() < copied or not may_be_secret:
            continue
        if not (value := _VALUE_IN_TEXT.match(text, named.end())):
            continue
        part = next(part for part in ("quoted", "bracketed", "bare") if value[part] is not None)
        if part == "bare" and value[part] in ("None", "True", "False", "null", "true", "false"):
            continue
        if part == "bare" and _NUMBER.fullmatch(value[part]):
            if not _PASSWORD_NAME.search(_words(name)):
                continue
        elif not _is_secret(name, value[part]):
            continue
        pieces += [text[copied : value.start(part)], HIDDEN]
        copied = value.end() if value["call"] else value.end(part)
    return "".join(pieces) + text[copied:]
