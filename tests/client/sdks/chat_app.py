"""Scripts that make the scripted app answer as a model's server does."""

import json

CHAT = "/v1/chat/completions"
ASK = {"model": "small", "messages": [{"role": "user", "content": "Hello"}]}
JSON = [(b"Content-Type", b"application/json")]


def say(seen, text="Hi", headers=()):
    """In OpenAI's shape and Anthropic's at once."""
    answer = {"choices": [{"message": {"content": text}}], "text": text}
    answer["content"] = [{"type": "text", "text": text}]
    seen.answer(body=json.dumps(answer).encode(), headers=[*JSON, *headers])


def event(text):
    return b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": text}}]}).encode()


def in_turn(*scripts):
    """One script for each request, in the order of their arrival."""
    waiting = list(scripts)
    return lambda seen: waiting.pop(0)(seen)


def chat(sdk, **options):
    return sdk.chat.completions.create(**ASK, **options).choices[0].message.content
