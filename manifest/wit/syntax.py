"""Splits WIT source into nested items, each with the comments that lead up to it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tollhouse.manifest.errors import ManifestError

MAX_DEPTH = 32

_TOKEN = re.compile(
    r"\s+|(?P<comment>//.*)|(?P<block>/\*)"
    r'|(?P<word>%?[A-Za-z0-9][\w+-]*|"(?:[^"\\\n]|\\.){0,1000}"|->|\S)'
)
_ANNOTATED = re.compile(r"///+\s*@")
_BLOCK_EDGE = re.compile(r"/\*|\*/")
_CLOSERS = {"{": "}", "(": ")"}
_ANGLES = {"<": 1, ">": -1}


@dataclass(frozen=True, slots=True, eq=False)
class Line:
    """One line of a comment."""

    text: str
    place: str
    documents: bool


@dataclass(slots=True)
class Item:
    """A statement, a definition or a parameter."""

    place: str = ""
    comments: list[Line] = field(default_factory=list)
    words: list[str] = field(default_factory=list)  # outside its brackets; a name keeps its %
    members: list["Item"] = field(default_factory=list)  # what stands in its braces
    parameters: list["Item"] = field(default_factory=list)
    unstable: bool = False  # a build leaves it out unless its feature is turned on


class _Word(NamedTuple):
    text: str
    place: str


def spelt(words: list[str]) -> str:
    """A name or a path as a component has it, without the % that tells a name from a keyword."""
    return "".join(word.removeprefix("%") for word in words)


def read_items(source: str, file: str) -> list[Item]:
    return _items(_tokens(source, file), None, 0)


def _tokens(source: str, file: str) -> Iterator[Line | _Word]:
    position, number, last_word_line = 0, 1, 0
    while token := _TOKEN.match(source, position):
        end, place = token.end(), f"{file}:{number}"
        if comment := token["comment"]:
            # After code on the same line, a doc comment would be taken for the next item's.
            if _ANNOTATED.match(comment) and number == last_word_line:
                raise ManifestError(f"{place}: put the annotation on the line above its function")
            yield Line(comment.lstrip("/").strip(), place, comment.startswith("///"))
        elif token["block"]:
            end = _block_end(source, position, place)
            documents = source.startswith("/**", position)
            for offset, text in enumerate(source[position + 2 : end - 2].split("\n")):
                yield Line(text.strip().lstrip("*").strip(), f"{file}:{number + offset}", documents)
        elif word := token["word"]:
            last_word_line = 0 if word in _CLOSERS else number
            yield _Word(word, place)
        number += source.count("\n", position, end)
        position = end


def _block_end(source: str, start: int, place: str) -> int:
    depth = 0
    for edge in _BLOCK_EDGE.finditer(source, start):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    raise ManifestError(f"{place}: this comment is never closed")


def _items(tokens: Iterator[Line | _Word], opener: _Word | None, depth: int) -> list[Item]:
    if opener and depth > MAX_DEPTH:
        raise ManifestError(f"{opener.place}: brackets are nested more than {MAX_DEPTH} deep")
    closer = _CLOSERS[opener.text] if opener else None
    items, strays = [Item()], Item()  # comments in the middle of an item belong to nothing
    angles = 0  # a comma between < and > is a type's own
    for token in tokens:
        item = items[-1]
        if isinstance(token, Line):
            (strays if item.words else item).comments.append(token)
        elif token.text == closer:
            return [*items, strays]
        elif token.text in _CLOSERS.values():
            raise ManifestError(f"{token.place}: this {token.text} closes nothing")
        elif token.text == "(":
            inside = _items(tokens, token, depth + 1)
            if item.words[:1] == ["@"]:  # such as @since(…), between an item and its docs
                item.unstable |= item.words == ["@", "unstable"]
                item.words, item.place = [], ""
                strays.members += inside
            elif item.words[-1:] == ["->"]:  # named results, which older tools have
                strays.members += inside
            elif item.parameters:
                raise ManifestError(f"{item.place}: a semicolon is missing")
            else:
                item.parameters = inside
        elif token.text == "{":
            item.members = _items(tokens, token, depth + 1)
            items.append(Item())
        elif token.text == ";" or (token.text == "," and not angles):
            items.append(Item())
            angles = 0
        else:
            angles += _ANGLES.get(token.text, 0)
            item.place = item.place or token.place
            item.words.append(token.text)
    if opener:
        raise ManifestError(f"{opener.place}: this {opener.text} is never closed")
    return [*items, strays]
