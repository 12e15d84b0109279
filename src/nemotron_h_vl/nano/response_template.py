"""Nano's reply format, for `tokenizer.parse_response`. TRL and `transformers serve` find tool calls with it."""

END_OF_TURN = "<SPECIAL_12>"

RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<SPECIAL_11>Assistant\n",
    "fields": {
        # Only at the start: a later <think> is part of the answer.
        "reasoning_content": {"open_pattern": r"\A<think>", "close": ["</think>", END_OF_TURN]},
        "tool_calls": {
            # A block that was cut off stays text. The empty groups stand in for keys that a call leaves out.
            "open_pattern": r"<TOOLCALL>(?P<name>)(?P<arguments>)(?=\s*\[.*?\]\s*</TOOLCALL>)",
            "close_pattern": r"(?<=\]\s*)</TOOLCALL>",
            "content": "json",
            "transform_each": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        },
        "content": {"close": END_OF_TURN, "repeats": True, "join": ""},
    },
}
