"""What the pack's state keys are annotated with."""

from typing import TypeVar

from langchain.agents.middleware.types import OmitFromSchema

T = TypeVar("T")

OUTPUT_ONLY = OmitFromSchema(output=False)
PRIVATE = OmitFromSchema()


def latest(_: T, new: T) -> T:
    """A reducer under which parallel writes are no error."""
    return new
