"""What one person's decision does to a case."""

from collections import Counter
from collections.abc import Collection
from typing import Any
from uuid import uuid4

from agentkit._calls.arguments import Arguments, InvalidArguments
from agentkit._calls.decisions import empty_seats, is_same_person, standing
from agentkit._clock import timestamp
from agentkit._errors import HookMistakeError, NotAllowedError, StaleAnswerError
from agentkit.hitl._case import Case
from agentkit.hitl._today import DeployedRule


def can_approve(case: Case, by: str, roles: Collection[str]) -> bool:
    if not _is_a_reviewer(case, by, roles) or _has_approved(case, by):
        return False
    with_them = [*case.votes, {"decision": "approve", "roles": roles}]
    return len(empty_seats(case.seats, with_them)) < len(empty_seats(case.seats, case.votes))


def turn_down(case: Case, answer: dict[str, Any], roles: Collection[str]) -> None:
    says = {"message": answer["message"]} if "message" in answer else {}
    case.votes.append(_vote(case, answer, roles) | {"says": says})
    case.close("rejected" if answer["type"] == "reject" else "responded")


def approve(
    case: Case, answer: dict[str, Any], roles: Collection[str], today: DeployedRule
) -> None:
    """An edit is an approval too."""
    by, kind, vote = answer["by"], answer["type"], _vote(case, answer, roles)
    if kind == "edit":
        arguments = _edit(case, answer["edited_action"]["args"], today)
        vote["says"] = {"args": case.args}
    elif _has_approved(case, by):
        raise StaleAnswerError(f"{by!r} has approved this call already. Another person must.")
    elif not can_approve(case, by, roles):
        waiting_for = empty_seats(case.seats, case.votes)
        raise NotAllowedError(f"The seats that {by!r} could fill are taken. Left: {waiting_for}.")
    else:
        arguments = today.arguments(case, None)
    case.votes.append(vote)
    if not empty_seats(case.seats, case.votes):
        # The rule that it was asked under is met. Today's may ask for more.
        seats = today.seats(case, arguments, if_asked=True)
        if empty_seats(seats, case.votes):
            case.seats = seats
            case.announce("opened")
        else:
            case.close("approved")
    elif kind == "edit":
        case.announce("opened")


def resolve(
    case: Case, by: str, roles: Collection[str], happened: bool, result: str | None
) -> None:
    if case.seats:
        _check_right(case, by, roles)
    elif not roles and not is_same_person(by, case.user):
        raise NotAllowedError(f"{by!r} holds no role, so cannot say what came of {case.name!r}.")
    found = "did take effect" if happened else "did not take effect"
    message = f"Staff have checked: this call {found}." + (f"\n{result}" if result else "")
    says = {"status": "ok" if happened else "error", "message": message}
    case.votes.append({"by": by, "decision": "resolve", "time": timestamp(), "says": says})
    case.close("resolved")


def _vote(case: Case, answer: dict[str, Any], roles: Collection[str]) -> dict[str, Any]:
    _check_right(case, by := answer["by"], roles)
    return {"by": by, "decision": answer["type"], "time": timestamp(), "roles": sorted(roles)}


def _edit(case: Case, edit: dict[str, Any], today: DeployedRule) -> Arguments | None:
    arguments = today.arguments(case, edit)
    # An edit may shed a seat only under the rule that asked for it, and not under a looser one.
    kept = Counter(case.seats if _has_loosened(case, today) else ())
    case.earlier_args.append([case.args, case.given_args])
    case.args, case.given_args = (arguments.shown, arguments.given) if arguments else (edit, None)
    case.card = uuid4().hex
    seats = today.seats(case, arguments, if_asked=False)
    case.seats = [*seats, *(kept - Counter(seats)).elements()] or case.seats
    return arguments


def _has_loosened(case: Case, today: DeployedRule) -> bool:
    try:
        seats = today.seats(case, today.arguments(case, None), if_asked=False)
    except (InvalidArguments, HookMistakeError):  # which the edit may be there to mend
        return True
    return not Counter(case.seats) <= Counter(seats)


def _check_right(case: Case, by: str, roles: Collection[str]) -> None:
    if is_same_person(by, case.user):
        raise NotAllowedError(f"{by!r} asked for this call to {case.name!r}, so cannot decide it.")
    if not _is_a_reviewer(case, by, roles):
        wanted = " or ".join(map(repr, dict.fromkeys(case.seats)))
        raise NotAllowedError(f"Deciding {case.name!r} takes the role {wanted}; {by!r} lacks it.")


def _is_a_reviewer(case: Case, by: str, roles: Collection[str]) -> bool:
    return not is_same_person(by, case.user) and any(role in roles for role in case.seats)


def _has_approved(case: Case, by: str) -> bool:
    return any(is_same_person(by, vote["by"]) for vote in standing(case.votes))
