"""How an operation of the API is declared. Its route and its description both come from this."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Generic, TypeVar, get_args, get_type_hints

import msgspec

from tollhouse.ledger.ledger import Ledger

Given = TypeVar("Given")
Work = Callable[["Call[Any]"], object]
Csv = Iterator[str]  # each part is made in a turn of its own, so none may hold a transaction


class Access(Enum):
    OWN = auto()  # any subject, for their own account
    PAYING = auto()  # the same, with a token that may pay
    BILLING = auto()


class Input(msgspec.Struct, forbid_unknown_fields=True):
    """A misspelt name must not pass for a default: a key could then be good for every app."""


@dataclass(frozen=True, slots=True)
class Call(Generic[Given]):
    ledger: Ledger
    account: str  # the token's own. No input names another, except for the billing role.
    given: Given  # a POST's body; otherwise the query and the path's parameters
    idempotency_key: str | None


@dataclass(frozen=True, slots=True)
class Operation:
    method: str
    path: str
    access: Access
    work: Work  # runs on a thread
    takes: type[Input]
    gives: Any
    status: int = 200
    needs_key: bool | None = None  # whether Idempotency-Key is required; None if it is not read
    refusals: dict[int, str] = field(default_factory=dict)


class Operations(list[Operation]):
    def declare(
        self, method: str, path: str, access: Access, **more: Any
    ) -> Callable[[Work], Work]:
        """The function's annotations give the input and the answer; its docstring, the summary."""

        def add(work: Work) -> Work:
            hints = get_type_hints(work)
            [takes] = get_args(hints["call"])
            self.append(Operation(method, path, access, work, takes, hints["return"], **more))
            return work

        return add
