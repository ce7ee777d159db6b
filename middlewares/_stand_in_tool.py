"""Answer a call in a tool's place, and still give all inner middleware its turn."""

import asyncio
from collections.abc import Callable
from typing import Any

from langchain_core.tools import BaseTool


class StandInTool(BaseTool):
    """Looks like `real`, which runs only if `answer` gives `None` for the call. `answer` may block.

    It fires no callbacks of its own, as nothing runs.
    """

    real: BaseTool
    answer: Callable[[Any], Any]

    @classmethod
    def of(cls, tool: BaseTool, answer: Callable[[Any], Any]) -> "StandInTool":
        shown = ("name", "description", "args_schema", "metadata", "tags")
        return cls(real=tool, answer=answer, **{field: getattr(tool, field) for field in shown})

    def _run(self, /, **args: Any) -> Any:
        return self.invoke(args)

    def invoke(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        answer = self.answer(input)
        return self.real.invoke(input, *args, **kwargs) if answer is None else answer

    async def ainvoke(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        answer = await asyncio.to_thread(self.answer, input)
        return await self.real.ainvoke(input, *args, **kwargs) if answer is None else answer
