"""The body of a chat completion request: OpenAI's fields, and those of vLLM's that clients of this model send."""

from codecs import BOM_UTF8
from http import HTTPStatus
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import from_json

from nemotron_h_vl.prompts.messages import check_content
from nemotron_h_vl.server.errors import ApiError

MAX_CHOICES = 16
MAX_STOP_STRINGS = 16
MAX_TOP_LOGPROBS = 20

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenId = Annotated[int, Field(ge=0, strict=False)]  # a key of a JSON object is a string
StopString = Annotated[str, Field(min_length=1, max_length=1000)]


class Fields(BaseModel, strict=True, extra="forbid"):
    """A null is the same as no field."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Link(Fields):
    url: str

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, given: object) -> object:
        return {"url": given} if isinstance(given, str) else given


class ImageLink(Link):
    detail: Literal["auto", "low", "high"] = "auto"


class Sound(Fields):
    data: str  # base64
    format: Annotated[str, Field(pattern=r"^\w+$")] = "wav"


class BasePart(Fields):
    cache_control: Any = None  # a hint for servers that cache only on request


class TextPart(BasePart):
    type: Literal["text"]
    text: str


class ImagePart(BasePart):
    type: Literal["image_url"]
    link: ImageLink = Field(alias="image_url")


class VideoPart(BasePart):
    type: Literal["video_url"]
    link: Link = Field(alias="video_url")


class AudioPart(BasePart):
    type: Literal["audio_url"]
    link: Link = Field(alias="audio_url")


class InputAudioPart(BasePart):
    type: Literal["input_audio"]
    input_audio: Sound

    @property
    def link(self) -> Link:
        return Link(url=f"data:audio/{self.input_audio.format};base64,{self.input_audio.data}")


MediaPart = ImagePart | VideoPart | AudioPart | InputAudioPart
ContentPart = Annotated[TextPart | MediaPart, Field(discriminator="type")]


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_list(given: object) -> object:
    return [given] if isinstance(given, str) else given


def _check_function(given: dict[str, Any]) -> dict[str, Any]:
    """It stays a dict, because the order of its keys shows in the prompt."""
    function = given.get("function")
    if given.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('only functions are supported, as {"type": "function", "function": {"name": ...}}')
    if not isinstance(function.get("parameters") or {}, dict):
        raise ValueError("a function's parameters are a JSON schema")
    return given


def _check_choice(given: object) -> object:
    """Ahead of the union, whose first complaint would be that a function is not one of the three words."""
    return _check_function(given) if isinstance(given, dict) else given


Function = Annotated[dict[str, Any], AfterValidator(_check_function)]
ToolChoice = Annotated[Literal["auto", "none", "required"] | dict[str, Any], BeforeValidator(_check_choice)]


class Call(Fields, extra="ignore"):
    name: str
    arguments: str = ""


class ToolCall(Fields, extra="ignore"):
    id: str | None = None
    function: Call


class ChatMessage(Fields, extra="ignore"):
    """Clients send a reply back with fields of their own, such as `parsed` and `annotations`."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart], BeforeValidator(_as_parts)] = []
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    @model_validator(mode="before")
    @classmethod
    def _check_content(cls, given: object) -> object:
        if isinstance(given, dict):
            check_content(given)
        return given


class JsonSchema(Fields):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # it always is


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' and the field json_schema go together")
        return self


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class TemplateOptions(Fields):
    enable_thinking: bool | None = None


class MediaOptions(Fields):
    """The processor's limits are not among them: those are for whoever starts the server."""

    max_num_tiles: Count | None = None
    max_num_patches: Count | None = None
    use_audio_in_video: bool | None = None
    fps: float | None = None
    num_frames: Count | None = None


class ChatRequest(Fields):
    model: str | None = None
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    n: Annotated[Count, Field(le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    mm_processor_kwargs: MediaOptions = MediaOptions()

    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    stop: Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS), BeforeValidator(_as_list)] = []

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}

    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    thinking_token_budget: Annotated[int, Field(ge=0)] | None = None

    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: list[Function] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    # These say who is asking, and ask for nothing.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    # These are accepted only with the value that describes what the server does anyway.
    store: Literal[False] = False
    modalities: list[Literal["text"]] = ["text"]
    service_tier: Literal["auto", "default"] = "auto"
    verbosity: Literal["medium"] = "medium"
    add_generation_prompt: Literal[True] = True
    continue_final_message: Literal[False] = False
    ignore_eos: Literal[False] = False

    @property
    def think(self) -> bool | None:
        """The model has no levels of effort. With None, the flags in the messages and the template decide."""
        if self.reasoning_effort is None:
            return self.chat_template_kwargs.enable_thinking
        return self.reasoning_effort != "none"

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.chat_template_kwargs.enable_thinking not in (None, self.think):
            raise ValueError("reasoning_effort and enable_thinking contradict each other")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self


def read_request(body: bytes) -> ChatRequest:
    try:
        fields = from_json(body.removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(HTTPStatus.BAD_REQUEST, f"The body is not JSON in UTF-8: {error}.") from None
    try:
        return ChatRequest.model_validate(fields)
    except ValidationError as error:
        raise _refusal(error) from None


def _refusal(error: ValidationError) -> ApiError:
    """About the first fault, and without its value, which may be a whole file."""
    fault = error.errors()[0]
    # pydantic also names the member of a union that it tried, as in "literal['auto']".
    param = ".".join(str(step) for step in fault["loc"] if "[" not in str(step))[:200] or None
    if fault["type"] in ("extra_forbidden", "none_required"):
        message = f"{param} is not supported. Leave it out."
        return ApiError(HTTPStatus.BAD_REQUEST, message, param=param, code="unsupported_parameter")
    reason = fault["msg"].removeprefix("Value error, ").removesuffix(".")[:300]
    return ApiError(HTTPStatus.BAD_REQUEST, f"{param or 'The request'}: {reason}.", param=param)
