"""Find personal data as people type it. Every pattern is bounded, so the time is linear."""

import ipaddress
import re
import string
from collections.abc import Iterator
from typing import TypeAlias

from langchain.agents.middleware import PIIMatch

_Span: TypeAlias = tuple[int, int, str]

# Both steps keep each character's position.
_AS_ASCII = str.maketrans(
    {chr(ord(char) + 0xFEE0): char for char in string.ascii_letters + string.digits + "@._+-()"}
    | dict.fromkeys("\u00a0\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("×Ⅹⅹ", "X")
)
_JSON_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|[nrt])"

_WORTH_A_LOOK = r"[@＠]|\d{2}|\d[.．:]"
_DOMAIN = r"(?a)@(?!\dx\.)(?:[a-zA-Z\d][a-zA-Z\d-]{0,62}\.){1,8}[a-zA-Z]{2,24}"
_NEXT_SENTENCE = r"(?:(?<=\.com|\.org|\.net|\.edu)|(?<=\.cn))\.[A-Z][a-z]{2,}$"
_MAILBOX_BACKWARDS = r"(?a)[\w%+-]+(?:[.'][\w%+-]+)*"
_IP = (
    r"(?ai)(?<![\dv])(?<!\d\.)\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)"
    r"|(?<![a-z\d])[23f][a-f\d]{3}(?:::?[a-f\d]{1,4}){1,7}(?:::)?(?![a-z\d])"
)
# After "2." a number is a fraction, unless that starts a line of a list.
_NOT_IN_A_NUMBER = r"(?<!\d)(?<!\d[a-f])(?:(?<!\d\.)|(?<=^[1-9]\.))"
_MOBILE = (
    rf"(?am)(?=[\d+(]){_NOT_IN_A_NUMBER}(?:(?:\+|00)?86[ -]?|\(\+?86\)[ -]?)?1(?:[35-9]\d|4[5-9])"
    r"(?:(?:(?: ?- ?| {0,2}|\.)\d{4}){2}|\d[ -]\d{4}[ -]\d{3}|\d[ -]\d{3}[ -]\d{4})(?![a-f]?\d)"
)
_DIGIT_GROUPS = (
    rf"(?am)(?=\d){_NOT_IN_A_NUMBER}\d++(?:(?: ?- ?| {{1,2}})\d++)*+(?: ?[Xx](?![a-z]))?"
)
_RESIDENT_ID = r"[1-8]\d{5}(?:18|19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])\d{3}[\dX]"
_CARD = r"3[47]\d{13}|3[0689]\d{12}|(?:35|2[2-7]|[4-69]\d)\d{14,17}"
_MOST_GROUPS = 6


def detect_pii(text: str) -> list[PIIMatch]:
    """Find `email`, `credit_card` (any bank card), `ip`, `mobile` and `resident_id` in a text.

    Mobile and ID numbers are mainland China's. Card and ID numbers must pass their checksums.

    Example:
        ```python
        detect_pii("电话13912345678请回电")
        # [{"type": "mobile", "value": "13912345678", "start": 2, "end": 13}]
        PIIMiddleware("personal_data", detector=detect_pii)  # LangChain's one-way redaction
        ```
    """
    if not re.search(_WORTH_A_LOOK, text):
        return []
    clean = re.sub(_JSON_ESCAPE, lambda found: "\n" * len(found[0]), text.translate(_AS_ASCII))
    mobiles = ((*found.span(), "mobile") for found in re.finditer(_MOBILE, clean))
    spans = [*_emails(clean), *_long_numbers(clean), *_addresses(clean), *mobiles]
    matches: list[PIIMatch] = []
    for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
        start = max(start, matches[-1]["end"]) if matches else start
        if start < end:
            matches.append(PIIMatch(type=kind, value=text[start:end], start=start, end=end))
    return matches


def _emails(text: str) -> Iterator[_Span]:
    for domain in re.finditer(_DOMAIN, text):
        at = domain.start()
        backwards = re.match(_MAILBOX_BACKWARDS, text[max(at - 64, 0) : at][::-1])
        if mailbox := backwards[0].rstrip("%+-.'") if backwards else "":
            yield at - len(mailbox), at + len(re.sub(_NEXT_SENTENCE, "", domain[0])), "email"


def _addresses(text: str) -> Iterator[_Span]:
    for found in re.finditer(_IP, text):
        try:
            ipaddress.ip_address(re.sub(r"\b0+(?=\d)", "", found[0]))
        except ValueError:
            continue
        yield *found.span(), "ip"


def _long_numbers(text: str) -> Iterator[_Span]:
    """Try each stretch of neighbouring groups, as a card may stand beside a date or an amount."""
    for run in re.finditer(_DIGIT_GROUPS, text):
        groups = list(re.finditer(r"\d+|[Xx]", run[0])) if len(run[0]) >= 14 else []
        first = 0
        while first < len(groups):
            stretch = groups[first : first + _MOST_GROUPS] if len(groups[first][0]) >= 3 else []
            while stretch and not (kind := _kind_of([group[0] for group in stretch])):
                stretch.pop()
            if stretch:
                yield run.start() + stretch[0].start(), run.start() + stretch[-1].end(), kind
            first += len(stretch) or 1


def _kind_of(groups: list[str]) -> str:
    if not 14 <= sum(map(len, groups)) <= 19:
        return ""
    number = "".join(groups).upper()
    if re.fullmatch(_RESIDENT_ID, number):
        values = (10 if char == "X" else int(char) for char in reversed(number))
        return "resident_id" if sum(v << place for place, v in enumerate(values)) % 11 == 1 else ""
    if re.fullmatch(_CARD, number) and all(len(group) >= 4 for group in groups[:-1]):
        doubled = (int(char) << place % 2 for place, char in enumerate(reversed(number)))
        return "credit_card" if sum(sum(divmod(v, 10)) for v in doubled) % 10 == 0 else ""
    return ""
