"""Keep what staff wrote from the user's page. The model reads it, and says what it sees fit."""

from typing import Any

from agentkit._messages import OUTCOME_KEY

# They do not say who refused, as the user may have done so after staff approved.
_PLAINLY = {
    "reject": "This call was not approved. It did not run.",
    "respond": "A person answered in this call's place. It did not run.",
    "resolve": "Staff have checked what came of this call.",
}


def staffs_word(outcome: Any) -> str | None:
    """What to show in the place of a result that may quote staff."""
    is_staffs = isinstance(outcome, dict) and "review_id" in outcome
    return _PLAINLY.get(outcome.get("decision")) if is_staffs else None


def without_staffs_notes(state: Any) -> Any:
    """Finds audit entries and messages anywhere in plain data."""
    if isinstance(state, list):
        return [without_staffs_notes(part) for part in state]
    if not isinstance(state, dict):
        return state
    metadata = state.get("response_metadata")
    if plainly := staffs_word(metadata.get(OUTCOME_KEY) if isinstance(metadata, dict) else state):
        return state | {key: plainly for key in ("content", "result", "error") if state.get(key)}
    return {key: without_staffs_notes(part) for key, part in state.items()}
