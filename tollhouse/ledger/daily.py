"""Keeps each day's fees by tool and by payer, so that no report has to read the fees themselves."""

from collections import Counter
from dataclasses import dataclass, field

from tollhouse.ledger.database import Session
from tollhouse.ledger.periods import DAY
from tollhouse.ledger.schema import daily_earnings, daily_spending
from tollhouse.wire.price import Usage, usage_in, usage_text


@dataclass(slots=True)
class Totals:
    """One transaction's fees and refunds. An owner's own calls are not among them."""

    # Calls, fees and refunds, by payer's and tool's id.
    sums: dict[tuple[int, int], list[int]] = field(default_factory=dict)
    usage: dict[int, Counter[str]] = field(default_factory=dict)  # by tool's id

    def add_fee(self, payer_id: int, tool_id: int, credits: int, usage: Usage | None) -> None:
        if sums := self.sums.get((payer_id, tool_id)):
            sums[0] += 1
            sums[1] += credits
        else:
            self.sums[payer_id, tool_id] = [1, credits, 0]
        if usage:
            self.usage.setdefault(tool_id, Counter()).update(usage)

    def add_refund(self, payer_id: int, tool_id: int, credits: int) -> None:
        self.sums.setdefault((payer_id, tool_id), [0, 0, 0])[2] += credits

    def save(self, session: Session) -> None:
        day = session.now // DAY
        by_payer = []
        by_tool: dict[int, list[list[int]]] = {}
        for (payer_id, tool_id), sums in sorted(self.sums.items()):
            by_payer.append((payer_id, day, tool_id, *sums))
            by_tool.setdefault(tool_id, []).append(sums)
        session.upsert(daily_spending, by_payer)
        usages = self._usage_of_whole_day(session, day, list(by_tool))
        rows = [
            (tool_id, day, *map(sum, zip(*sums, strict=True)), usages.get(tool_id))
            for tool_id, sums in by_tool.items()
        ]
        session.upsert(daily_earnings, rows)

    def _usage_of_whole_day(self, session: Session, day: int, tools: list[int]) -> dict[int, str]:
        """Added up here, since the counts can pass 64 bits."""
        query = daily_earnings.select().filter_by(day=day)
        totals = {
            row.tool_id: Counter(usage_in(row.usage))
            for row in session.among(query, daily_earnings.c.tool_id, tools)
            if row.usage
        }
        for tool_id, usage in self.usage.items():
            totals.setdefault(tool_id, Counter()).update(usage)
        return {tool_id: usage_text(usage) for tool_id, usage in totals.items()}
