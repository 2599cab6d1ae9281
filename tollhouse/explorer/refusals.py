"""Why a call came to nothing, in words that say what to do about it."""

from http.client import responses

from tollhouse.client.responses import Response

_ADVICE = {
    "payer_required": "The manager did not accept the token. It may have expired, or be from "
    "another issuer.",
    "no_credit": "The account has too little credit for this call.",
    "key_unknown": "The manager does not know this API key. It may have been revoked, or be so "
    "new that the ledger has not yet sent it.",
    "key_expired": "This API key has expired.",
    "key_not_for_app": "This API key is for other apps.",
    "key_exhausted": "What is left of this API key's cap does not cover this call.",
}


def explained(refusal: Response, reason: str | None = None) -> str:
    """For an answer that the manager gave in the app's place."""
    advice = _ADVICE.get(reason or refusal.refusal or "", "")
    return f"{advice} The manager said: {refusal.error}".strip()


def unexplained(status: int) -> str:
    named = f"{status} {responses.get(status, '')}".strip()
    return f"The app answered {named}, and gave no reason."
