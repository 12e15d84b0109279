"""Use this package's classes on models that run the code in their folders, and print the results as JSON.

python use_saved_code.py NANO PARSE
"""

import json
import sys

from support import picture, says
from transformers import AutoModel, AutoProcessor

from nemotron_h_vl import ChatCollator, Conversation
from nemotron_h_vl.documents import ModelParser


def load(folder):
    model = AutoModel.from_pretrained(folder, dtype="float32", trust_remote_code=True)
    return model, AutoProcessor.from_pretrained(folder, trust_remote_code=True)


def results(nano_folder, parse_folder):
    model, processor = load(nano_folder)
    processor.max_num_tiles = 2
    chat = Conversation(model, processor)
    replies = [chat.ask("What?", images=picture(0, 250, 190), max_new_tokens=4), chat.ask("Sure?", max_new_tokens=4)]
    batch = ChatCollator(processor)([{"messages": [says("user", "Hi"), says("assistant", "Hello")]}])
    parser = ModelParser(*load(parse_folder), max_new_tokens=4)
    return {
        "package": type(model).__module__.partition(".")[0],
        "replies": [[reply.answer, reply.prompt_tokens, reply.reused_tokens] for reply in replies],
        "labels": batch["labels"].tolist(),
        "page": parser.parse(picture(0, 150, 70)).pages[0].output,
        "drafts": [parser.acceptance_rate, parser.tokens_per_step],
    }


if __name__ == "__main__":
    print(json.dumps(results(*sys.argv[1:])))
