"""Reads a passport's machine-readable zone (ICAO 9303, part 4)."""

import re
from itertools import cycle

import wit_world
from componentize_py_types import Err

ZONE = re.compile(r"[A-Z0-9<]*")


class WitWorld(wit_world.WitWorld):
    def verify_document(self, lines: str) -> wit_world.Fields:
        parts = lines.split()
        if [len(part) for part in parts] != [44, 44] or not parts[0].startswith("P"):
            raise Err("a passport has two lines of 44 characters, and the first starts with P")
        names, data = parts
        checked = {
            "document number": data[0:10],
            "date of birth": data[13:20],
            "expiry date": data[21:28],
            "whole line": data[0:10] + data[13:20] + data[21:44],
        }
        for what, text in checked.items():
            if str(self.check_digit(text[:-1])) != text[-1]:
                raise Err(f"the check digit of the {what} is wrong")
        surname, _, given_names = names[5:].partition("<<")
        return wit_world.Fields(
            surname=readable(surname),
            given_names=readable(given_names),
            number=readable(data[0:9]),
            nationality=readable(data[10:13]),
            born=data[13:19],
            expires=data[21:27],
        )

    def check_digit(self, text: str) -> int:
        if not ZONE.fullmatch(text):
            raise Err("only A to Z, 0 to 9 and < may appear")
        values = (0 if character == "<" else int(character, 36) for character in text)
        return sum(value * weight for value, weight in zip(values, cycle((7, 3, 1)))) % 10


def readable(text: str) -> str:
    return text.replace("<", " ").strip()
