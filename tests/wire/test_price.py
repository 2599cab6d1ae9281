import random

import pytest

from tollhouse.wire.price import credits_in, price_text

LARGEST = 2**53 - 1


@pytest.mark.parametrize(
    ("credits", "text"),
    [
        (0, "0 credits"),
        (1, "1 credits"),  # approvals match byte for byte, so there is no singular
        (5000, "5000 credits"),
        (1_000_000, "1000000 credits"),
        (LARGEST, "9007199254740991 credits"),
    ],
)
def test_a_prices_text(credits, text):
    assert price_text(credits) == text
    assert credits_in(text) == credits


def test_every_price_is_read_back():
    chance = random.Random(0)
    for _ in range(1000):
        credits = chance.getrandbits(chance.randint(1, 53))
        assert credits_in(price_text(credits)) == credits


@pytest.mark.parametrize(
    "number",
    [
        *("", "many", "-5", "+5", "5.0", "5e3", "0x10", "5,000", "5_000", " 5", "5\n"),
        pytest.param("\N{ARABIC-INDIC DIGIT FIVE}", id="a digit of another script"),
        pytest.param("\N{SUPERSCRIPT TWO}", id="a superscript"),
        pytest.param("9" * 21, id="past 64 bits"),
        pytest.param("9" * 5000, id="past what int() reads"),
    ],
)
def test_what_is_no_plain_number_names_0(number):
    assert credits_in(f"{number} credits") == 0
