"""Hold a `Conversation` to a fresh run."""

import torch
from support import assert_close, chat_inputs, says


class Recorder(list):
    """A logits processor that keeps what it sees."""

    def __call__(self, ids, scores):
        self.append(scores.clone())
        return scores


def checked(chat, *content, think=None, **arguments):
    """Ask, or without content reply, and compare the logits with those of a fresh run."""
    got, want, short = Recorder(), Recorder(), {"max_new_tokens": 5}
    speak = chat.ask if content else chat.reply
    reply = speak(*content, think=think, logits_processor=[got], **short, **arguments)
    history = chat.messages[:-1] + [says("system", "/think")] * bool(think)  # the template reads it, and drops it
    inputs = chat_inputs(chat.processor, history, tools=chat.tools, **chat.options).to(chat.model.device)
    settings = {name: value for name, value in arguments.items() if name not in ("images", "videos")}
    tokens = chat.model.generate(**inputs, **short, **settings, logits_processor=[want])[0, reply.prompt_tokens :]
    assert_close(torch.stack(got), torch.stack(want))
    assert (reply.reasoning if think else reply.answer) == chat.processor.decode(tokens).strip()
    return reply
