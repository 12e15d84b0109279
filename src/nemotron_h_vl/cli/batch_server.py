"""Answer the tasks of `batch` on an OpenAI-compatible server: vLLM, or `serve`."""

import json
from argparse import Namespace
from collections.abc import Generator, Iterable

from PIL import Image

from nemotron_h_vl.chat.grammars import read_response_format
from nemotron_h_vl.chat.media_decoder import MediaItem
from nemotron_h_vl.chat.replies import THINKING_END, Reply, ToolCall, split_reasoning
from nemotron_h_vl.cli.answering import (
    TOP_P,
    length_of,
    reply_fields,
    temperature_of,
    wants_reasoning,
    with_system_and_flag,
)
from nemotron_h_vl.cli.arguments import OWN_FILES, Options, given, only_limits
from nemotron_h_vl.cli.attachments import explaining_format
from nemotron_h_vl.cli.batch_inputs import Chat, Task
from nemotron_h_vl.cli.chats import map_media
from nemotron_h_vl.cli.data_urls import embedded_part
from nemotron_h_vl.cli.output import USER_ERRORS, describe_with_flags
from nemotron_h_vl.cli.threads import map_unordered
from nemotron_h_vl.client.openai import Client, JsonObject
from nemotron_h_vl.client.retries import ServerDownError
from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.media.video_files import VideoFile
from nemotron_h_vl.prompts.messages import Part
from nemotron_h_vl.sound.files import SoundFile

DEFAULT_CONCURRENCY = 8
DEFAULT_TIMEOUT = 600  # seconds


class ServerBackend:
    hears = False  # no server says whether it does

    def __init__(self, args: Namespace, options: Options) -> None:
        self.args = args
        self.schema = read_response_format(args.response_format)
        self.limits = Limits(**only_limits(options | OWN_FILES))
        timeout = args.timeout or DEFAULT_TIMEOUT
        self.client = Client(args.server, args.served_model_name, timeout, **given(args, "retries"))
        self.model = self.client.model
        served = self.client.models()
        if self.model not in served:
            raise ValueError(f"{self.client.url} serves {list(served)}, not {self.model!r}. Change served_model_name.")
        self.weights: object = served[self.model]

    def start(self) -> None:
        """The server has answered already."""

    def answer(self, tasks: Iterable[Task]) -> Generator[tuple[Task, JsonObject], None, None]:
        try:
            yield from map_unordered(self._answer_one, tasks, self.args.concurrency or DEFAULT_CONCURRENCY)
        except ServerDownError as error:
            error.add_note("The answers so far are written, and the same command goes on from there.")
            raise

    def _answer_one(self, task: Task) -> tuple[Task, JsonObject]:
        try:
            chat = task.read()
            messages = with_system_and_flag(chat.messages, self.args)
            thinking = wants_reasoning(messages, default=False)
            completion = self.client.complete(self._request(Chat(messages, chat.tools), thinking))
            has_schema = self.schema is not None
            return task, reply_fields(read_reply(completion, thinking, has_schema), has_schema)
        except ServerDownError:
            raise
        except USER_ERRORS as error:
            return task, {"error": describe_with_flags(error)}

    def _request(self, chat: Chat, thinking: bool) -> JsonObject:
        """The fields for the template, the budget and the tiles are vLLM's."""
        args = self.args
        request = {
            "messages": map_media(chat.messages, self._embed),
            "max_tokens": length_of(args, thinking),
            "temperature": temperature_of(args, thinking),
            "chat_template_kwargs": {"enable_thinking": thinking},
            **given(args, "seed"),
        }
        if request["temperature"]:
            request["top_p"] = TOP_P
        if chat.tools:
            request["tools"] = chat.tools
        if self.schema is not None:
            named = {"name": "answer", "schema": self.schema}
            request["response_format"] = {"type": "json_schema", "json_schema": named}
        if thinking and args.thinking_budget is not None:
            request["thinking_token_budget"] = args.thinking_budget
        media_options = given(args, "max_num_tiles", "max_num_patches", "use_audio_in_video")
        if media_options:
            request["mm_processor_kwargs"] = media_options
        return request

    def _embed(self, kind: str, source: MediaFile | Image.Image | str) -> Part:
        """A bad file is found here. A server may answer 500 to it, which would be retried."""
        if isinstance(source, str):
            raise ValueError(f"{source} is a folder of frames, and a server takes a video as one file.")
        if kind == "video" and isinstance(source, MediaFile):
            with explaining_format(MediaItem("video", source)):
                VideoFile(source, self.limits, corrects=False)
        if kind == "audio" and isinstance(source, MediaFile):
            SoundFile(source, self.limits)
        return embedded_part(kind, source, self.limits)


def read_reply(completion: JsonObject, thinking: bool, has_schema: bool) -> Reply:
    """A server without a reasoning parser leaves the reasoning in the content."""
    try:
        choice = completion["choices"][0]
        message = choice["message"]
        finished = {"stop": True, "tool_calls": True, "length": False}[choice["finish_reason"]]
        answer = (message.get("content") or "").strip()
        reasoning = (message.get("reasoning") or message.get("reasoning_content") or "").strip()
        calls = [_read_call(call) for call in message.get("tool_calls") or ()]
        prompt_tokens = int(completion["usage"]["prompt_tokens"])
        completion_tokens = int(completion["usage"]["completion_tokens"])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"The server's answer is not a finished completion: {completion!s:.300}") from error
    if thinking and not reasoning and (THINKING_END in answer or not finished):
        reasoning, answer = split_reasoning(answer, thinking)
    parsed = _parse(answer) if has_schema and finished and not calls else None
    shown = reasoning if thinking or reasoning else None
    return Reply(answer.strip(), shown, calls, finished, prompt_tokens, 0, completion_tokens, parsed)


def _read_call(call: JsonObject) -> ToolCall:
    function = call["function"]
    return {"type": "function", "function": {"name": function["name"], "arguments": json.loads(function["arguments"])}}


def _parse(answer: str) -> object:
    try:
        return json.loads(answer)
    except ValueError as error:
        raise ValueError(f"The server did not keep to the schema: {answer!r:.300}") from error
