"""The `agentkit` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel

from agentkit._text import printable
from agentkit.demo._terminal import chat_freely, play_script, worded
from agentkit.tongyi import chat_tongyi, find_api_key


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="agentkit")
    demo = parser.add_subparsers(dest="command", required=True).add_parser(
        "demo",
        help="watch an agent pause for a client tool and an approval",
        description="Plays a script offline, or chats with Qwen if DASHSCOPE_API_KEY is set.",
    )
    demo.add_argument(
        "--model",
        help="chat with this init_chat_model string, e.g. openai:gpt-5; for an OpenAI-compatible "
        "server, also set OPENAI_BASE_URL",
    )
    demo.add_argument("--web", action="store_true", help="serve the demo as a page on 127.0.0.1")
    demo.add_argument("--port", type=int, default=8000, help="for --web; 0 picks a free one")
    demo.add_argument("--data", type=Path, default=".agentkit-demo", help="where --web keeps chats")
    options = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Windows pipes may lack Chinese
    try:
        model = _choose_model(options.model)
    except Exception as error:  # each provider has its own
        print(printable(f"agentkit: cannot set up the model: {error}"), file=sys.stderr)
        return 2
    try:
        if options.web:
            return _serve(model, options.port, options.data)
        return play_script() if model is None else chat_freely(model)
    except KeyboardInterrupt:
        return 130


def _serve(model: BaseChatModel | None, port: int, folder: Path) -> int:
    try:
        from agentkit.demo._web import serve  # needs an extra

        serve(model, port, folder)
    except (ImportError, OSError, OverflowError) as error:
        hint = "" if isinstance(error, ImportError) else ". Try another --port or --data."
        print(f"agentkit: {error}{hint}", file=sys.stderr)
        return 2
    return 0


def _choose_model(name: str | None) -> BaseChatModel | None:
    if not (name := name or (find_api_key() and "qwen-max")):
        print(worded("demo.offline"))
        return None
    is_qwen = name.casefold().startswith("qwen")
    model = chat_tongyi(name) if is_qwen else init_chat_model(name)
    print(worded("demo.model", name=f"Qwen ({name})" if is_qwen else name))
    return model
