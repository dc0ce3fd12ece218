"""A run's figures, as rows and as a table."""

import statistics
from dataclasses import dataclass

STOCK = "stock"


@dataclass(frozen=True)
class ThroughputRow:
    """One server against stock, a pair of output tokens per second for each repeat."""

    server: str
    concurrency: int
    stock_tokens_per_s: list[float]
    tokens_per_s: list[float]

    @property
    def ratios(self) -> list[float]:
        pairs = zip(self.tokens_per_s, self.stock_tokens_per_s, strict=True)
        return [ours / stock for ours, stock in pairs]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


def table(rows: list[ThroughputRow]) -> str:
    lines = [
        "| server | concurrency | stock, tokens/s | tokens/s | ratio | range of the ratio |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for row in rows:
        stock, ours = map(statistics.median, (row.stock_tokens_per_s, row.tokens_per_s))
        lines.append(
            f"| {row.server} | {row.concurrency} | {stock:,.1f} | {ours:,.1f} | {row.ratio:.3f} "
            f"| {min(row.ratios):.3f}-{max(row.ratios):.3f} |"
        )
    return "\n".join(lines)
