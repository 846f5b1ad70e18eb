"""Run as a script with vLLM's unpacked wheel on the path: passes standard input through its parser and its schema.

Its compiled parts and the packages that are not installed are replaced by empty stand-ins. Neither check runs them.
"""

import importlib.abc
import importlib.machinery
import json
import sys
from unittest.mock import MagicMock

from pydantic_core import core_schema


class Anything(type):
    def __getitem__(cls, _):
        return cls

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return MagicMock()

    def __get_pydantic_core_schema__(cls, *_):
        return core_schema.is_instance_schema(cls)  # So that no JSON passes for one.

    def __call__(cls, *arguments, **keywords):
        return MagicMock()


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        is_vllms = frame.f_globals.get("__name__", "").startswith("vllm") and not name.startswith("vllm")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_vllms else None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return Anything(name, (), {}) if name[0].isupper() and not name.isupper() else MagicMock()

        module.__getattr__ = attribute


def main():
    sys.meta_path.append(StandIns())
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms._current_platform = CpuPlatform()
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.reasoning import ReasoningParserManager
    from vllm.renderers.chat_utils.chat_message import parse_chat_message_content
    from vllm.tool_parsers import ToolParserManager
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    given = json.load(sys.stdin)
    parser = FlexibleArgumentParser()
    make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
    parsed = parser.parse_args(given["arguments"])
    validate_parsed_serve_args(parsed)
    requests = [ChatCompletionRequest.model_validate(body) for body in given["bodies"]]
    found = {
        "arguments": vars(parsed),
        "parsers": ReasoningParserManager.list_registered(),
        "tool_parsers": ToolParserManager.list_registered(),
        "conversations": [
            [
                part
                for said in request.messages
                for part in parse_chat_message_content(said, MagicMock(), "openai", False)
            ]
            for request in requests
        ],
        "tool_choices": [request.tool_choice for request in requests],
        "unknown": [sorted(request.model_extra) for request in requests],
        "sampling": [repr(request.to_sampling_params(100, {})) for request in requests],
    }
    print(json.dumps(found, default=str))


if __name__ == "__main__":
    main()
