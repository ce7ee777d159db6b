"""The texts that end users and reviewers read, from `words.json`, which the pages read too."""

import json
from pathlib import Path

LANGUAGES = ("en", "zh")
SOURCE = Path(__file__).with_name("words.json").read_text(encoding="utf-8")
TABLE: dict[str, dict[str, dict[str, str]]] = json.loads(SOURCE)


def say(key: str, language: str | None, /, **values: object) -> str:
    """The text under `"section.name"`, filled in. With no language, it is English."""
    section, name = key.split(".")
    return TABLE[section][name][language or "en"].format(**values)
