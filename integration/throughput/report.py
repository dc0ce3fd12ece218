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


@dataclass(frozen=True)
class FirstTokenRow:
    """One server against stock, a pair of times to first token for each repeat."""

    server: str
    stock_ms: list[float]
    ms: list[float]

    @property
    def ratios(self) -> list[float]:
        return [stock / ours for ours, stock in zip(self.ms, self.stock_ms, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


def table(rows: list[ThroughputRow]) -> str:
    lines = [
        "| server | concurrency | stock, tokens/s | tokens/s | ratio | range of the ratio |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for row in rows:
        figures = _figures(row.stock_tokens_per_s, row.tokens_per_s, row.ratios)
        lines.append(f"| {row.server} | {row.concurrency} | {figures} |")
    return "\n".join(lines)


def first_token_table(rows: list[FirstTokenRow]) -> str:
    lines = [
        "| server | stock, ms to first token | ms | speed-up | range of the speed-up |",
        "|---|--:|--:|--:|--:|",
    ]
    lines += [f"| {row.server} | {_figures(row.stock_ms, row.ms, row.ratios)} |" for row in rows]
    return "\n".join(lines)


def _figures(stock: list[float], ours: list[float], ratios: list[float]) -> str:
    medians = f"{statistics.median(stock):,.1f} | {statistics.median(ours):,.1f}"
    return f"{medians} | {statistics.median(ratios):.3f} | {min(ratios):.3f}-{max(ratios):.3f}"
