"""All of token checking, for a server that is one process."""

from tollhouse.tokens.errors import BadToken
from tollhouse.tokens.identity import Identity, identify, required_bearer, wrong_audience
from tollhouse.tokens.key_source import KeySource, Log
from tollhouse.tokens.rules import Rules
from tollhouse.tokens.signatures import KeySet
from tollhouse.tokens.urls import url_problem


class Checker:
    def __init__(self, rules: Rules, log: Log, *, development: bool = False) -> None:
        """With `development`, the issuer may use plain HTTP beyond loopback."""
        if problem := url_problem(rules.issuer, development=development):
            raise ValueError(f"the issuer {problem}")
        self._rules = rules
        self._source = KeySource(rules.issuer, self._take_keys, log, development=development)
        self._keys = KeySet(self._source.refresh)

    async def keep_fresh(self) -> None:
        await self._source.keep_fresh()

    async def identify(self, authorization: str | None) -> Identity:
        """Of the platform token in that header. Raises BadToken."""
        identity = await identify(required_bearer(authorization), self._keys, self._rules)
        if not identity.platform:
            raise BadToken(wrong_audience(self._rules))
        return identity

    def _take_keys(self) -> None:
        self._keys.replace(self._source.keys)
