"""What OpenAI's clients send, and what its own package makes of the replies."""

import asyncio
import contextlib
import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from chiasm.fronts.openai_bodies import ChatBody
from chiasm.fronts.openai_errors import error_reply
from chiasm.fronts.openai_requests import chat_request, parse_body
from chiasm.fronts.openai_routes import HANDLERS
from chiasm.router.service import ChatService
from chiasm_engine.errors import InvalidRequestError

HELLO = [{"role": "user", "content": "Hi"}]


def read(**body):
    return chat_request(parse_body(json.dumps(body).encode(), ChatBody))


def test_the_stream_helper_rebuilds_answers_that_start_out_of_order(stack):
    third_began = asyncio.Event()

    def backend(media):
        async def generate(request):
            if request.sampling.seed == 1:
                await third_began.wait()
            async with contextlib.aclosing(stack._backend(media)(request)) as outputs:
                async for output in outputs:
                    yield output
                    if request.sampling.seed == 2:
                        third_began.set()

        return generate

    service = ChatService(stack.intake, backend, "mini", stack.model.max_len)
    body = {"messages": HELLO, "n": 3, "seed": 0, "max_tokens": 40, "ignore_eos": True}

    async def post(**fields):
        with service.admit() as call:
            data = json.dumps(body | fields | {"logprobs": True}).encode()
            reply = await HANDLERS["/v1/chat/completions"](service, data, call)
            return reply if isinstance(reply, dict) else [chunk async for chunk in reply]

    state = ChatCompletionStreamState()
    for chunk in stack.run(post(stream=True)):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    rebuilt = state.current_completion_snapshot.choices
    assert [(c.index, c.message.content, len(c.logprobs.content)) for c in rebuilt] == [
        (c["index"], c["message"]["content"], 40) for c in stack.run(post())["choices"]
    ]
