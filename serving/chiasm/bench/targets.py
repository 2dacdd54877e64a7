"""The servers under test. Each streams a greedy answer of a fixed length, and notes the times."""

import base64
import json
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import aiohttp

from chiasm.client.connection import Access
from chiasm.client.grpc_client import AsyncClient
from chiasm.client.media import Image
from chiasm_engine.errors import ChiasmError, one_line

_TIMEOUT_SECONDS = 900


class Question(NamedTuple):
    text: str
    tokens: int
    photo: bytes | None = None


@dataclass
class Trace:
    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)  # of each piece of the answer
    prompt_tokens: int = 0
    tokens: int = 0  # as the server counts them; a piece may hold several


class Target(Protocol):
    name: str

    async def ask(self, question: Question) -> Trace: ...

    async def close(self) -> None: ...


class GrpcTarget:
    def __init__(self, address: str, access: Access) -> None:
        self.name = address
        self._client = AsyncClient(address, **access | {"timeout": _TIMEOUT_SECONDS})

    async def ask(self, question: Question) -> Trace:
        trace, prompt = Trace(), [Image(question.photo)] if question.photo else []
        async for piece in self._client.stream(
            [*prompt, question.text], temperature=0, max_tokens=question.tokens, ignore_eos=True
        ):
            trace.arrivals.append(time.perf_counter())
            trace.prompt_tokens = piece.usage.prompt_tokens
            trace.tokens = piece.usage.completion_tokens
        return trace

    async def close(self) -> None:
        await self._client.close()


class OpenAITarget:
    def __init__(
        self, url: str, model: str | None, *, transformers: bool = False, api_key: str | None = None
    ) -> None:
        self.name = url
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._model = model
        self._transformers = transformers
        # A connection for each request: some servers close idle ones at moments of their own.
        self._session = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {api_key}"} if api_key else {},
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS),
        )

    async def ask(self, question: Question) -> Trace:
        try:
            if self._model is None:
                async with self._session.get(f"{self._url}/models", raise_for_status=True) as reply:
                    self._model = (await reply.json())["data"][0]["id"]
            return await self._stream(json.dumps(self._body(question)))
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
            raise ChiasmError(f"{self.name}: {one_line(error)}") from error

    def _body(self, question: Question) -> dict[str, Any]:
        content: list[dict[str, Any]] = [{"type": "text", "text": question.text}]
        if question.photo:
            url = "data:image/jpeg;base64," + base64.b64encode(question.photo).decode()
            content.insert(0, {"type": "image_url", "image_url": {"url": url}})
        fixed_length: dict[str, Any] = {"ignore_eos": True}
        if self._transformers:
            config = {"min_new_tokens": question.tokens, "do_sample": False}
            fixed_length = {"generation_config": json.dumps(config)}
        return {
            "model": self._model,
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": question.tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fixed_length,
        }

    async def _stream(self, body: str) -> Trace:
        trace, headers = Trace(), {"content-type": "application/json"}
        url = f"{self._url}/chat/completions"
        async with self._session.post(url, data=body, headers=headers) as reply:
            if reply.status != 200:
                raise ValueError(f"HTTP {reply.status}: {(await reply.text())[:300]}")
            async for line in reply.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                if "error" in (event := json.loads(line[5:])):
                    raise ValueError(event["error"])
                # Some servers announce the role, with no token, before they start to work.
                for delta in (choice.get("delta", {}) for choice in event.get("choices", ())):
                    if delta.get("content") or ("content" in delta and "role" not in delta):
                        trace.arrivals.append(time.perf_counter())
                if usage := event.get("usage"):
                    trace.prompt_tokens = usage["prompt_tokens"]
                    trace.tokens = usage["completion_tokens"]
        if not trace.arrivals or not trace.tokens:
            raise ValueError("the stream had no text, or no usage")
        return trace

    async def close(self) -> None:
        await self._session.close()
