import asyncio

import pytest

from agentkit.tongyi import chat_tongyi
from tests.tongyi.support import KEY

AT_ONCE = 150
FRAME = b'data: {"output":{"choices":[{"finish_reason":"stop","message":{"content":"ok"}}]}}\n\n'
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: %d\r\n\r\n"


@pytest.mark.slow
async def test_more_calls_than_the_sdks_pool_holds_are_all_under_way_together():
    everyone = asyncio.Barrier(AT_ONCE)

    async def answer(reader, writer):
        await reader.readuntil(b"}]")
        await everyone.wait()
        writer.write(HEAD % len(FRAME) + FRAME)
        await reader.read()
        writer.close()

    server = await asyncio.start_server(answer, "127.0.0.1", backlog=AT_ONCE)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/api/v1"
    model = chat_tongyi(api_key=KEY, base_url=url, max_retries=0)
    async with asyncio.timeout(30):
        replies = await asyncio.gather(*(model.ainvoke("你好") for _ in range(AT_ONCE)))
    server.close()
    assert {reply.text for reply in replies} == {"ok"}
