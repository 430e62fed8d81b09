"""As much of OpenAI's chat completions as summaries and assessors use."""

from typing import Annotated

from msgspec import Meta, Struct


class _Message(Struct):
    content: str


class _Choice(Struct):
    message: _Message


class Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]

    @property
    def text(self) -> str:
        """Without what a reasoning model thinks aloud first."""
        return self.choices[0].message.content.rpartition("</think>")[2].strip()


def completions_url(base_url: str) -> str:
    return f"{base_url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"


def completion_request(model: str, instructions: str, material: str) -> dict[str, object]:
    messages = [{"role": "system", "content": instructions}, {"role": "user", "content": material}]
    return {"model": model, "messages": messages}
