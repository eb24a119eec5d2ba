"""Compare running OpenAI-compatible servers, which take turns so that changes in the machine's load affect all alike.

    python benchmarks/servers.py vlm=http://127.0.0.1:8000 llama.cpp=http://127.0.0.1:8080 [--json FILE]

The first server is the one judged. A name may be given to several URLs, such as one server under different flags;
each row then shows the best of them.
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from vlm.bench import WORKLOADS, Load, Round, Server, run_round
from vlm.cli.values import positive

# Servers word the text around an image a little differently, but a tile more or less is dozens of tokens.
PROMPT_TOKEN_SLACK = 8


class Row(NamedTuple):
    title: str
    unit: str
    max_tokens: int

    def figure(self, result: Round, workload: str) -> float:
        if self.unit == "s":
            return result.time_to_first_token_s
        if workload == "text":
            return 1 / result.time_per_token_s
        return result.requests_per_s if self.unit == "requests/s" else result.tokens_per_s

    def speed(self, values: list[float]) -> float:
        return 1 / median(values) if self.unit == "s" else median(values)


ROWS = {
    "new-image": Row("New photo, first token", "s", 1),
    "concurrent-images": Row("8 concurrent new photos", "requests/s", 64),
    "text": Row("One stream, decode", "tokens/s", 64),
    "concurrent-text": Row("16 concurrent text requests", "tokens/s", 64),
    "seen-image": Row("Photo seen before, first token", "s", 1),
}


def measure(servers: list[tuple[str, Server]], workload: str, repeat: int) -> dict[str, list[float]]:
    """Each name's figures, from its fastest URL."""
    row, figures, prompt_tokens = ROWS[workload], defaultdict(list), {}
    for number in range(repeat):
        turn = number % len(servers)
        for name, server in servers[turn:] + servers[:turn]:
            result = run_round(server, WORKLOADS[workload], Load(row.max_tokens))
            figures[name, server.base_url].append(row.figure(result, workload))
            prompt_tokens[name] = result.prompt_tokens
            progress = f"{figures[name, server.base_url][-1]:.4g} {row.unit}, {result.prompt_tokens:.0f} prompt tokens"
            print(f"{workload}, {name} at {server.base_url}: {progress}", file=sys.stderr)
        if max(prompt_tokens.values()) - min(prompt_tokens.values()) > PROMPT_TOKEN_SLACK:
            sys.exit(f"the servers saw different prompts, so check their image settings: {prompt_tokens}")
    return {
        name: max((values for (other, _), values in figures.items() if other == name), key=row.speed)
        for name, _ in servers
    }


def speed_ups(row: Row, figures: dict[str, list[float]]) -> dict[str, float]:
    first, *others = figures
    return {name: row.speed(figures[first]) / row.speed(figures[name]) for name in others}


def print_table(results: dict[str, dict[str, list[float]]]) -> None:
    first, *others = next(iter(results.values()))
    headings = ["Workload", first, *others, *(f"Against {name}" for name in others)]
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for workload, figures in results.items():
        row = ROWS[workload]
        cells = [f"{median(values):.3g} ({min(values):.3g}-{max(values):.3g})" for values in figures.values()]
        cells += [f"{ratio:.2f}x" for ratio in speed_ups(row, figures).values()]
        print(f"| {row.title}, {row.unit} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--workload", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--repeat", type=positive, default=3, help="rounds (default: 3)")
    parser.add_argument("--json", type=Path, help="also write every round's figure here, for chart.py")
    args = parser.parse_args()
    servers = [(name, Server.connect(url)) for name, _, url in (text.partition("=") for text in args.servers)]
    for _, server in servers:
        run_round(server, WORKLOADS["new-image"], Load(4))  # a first request pays for buffers and page faults
    results = {workload: measure(servers, workload, args.repeat) for workload in args.workload}
    print_table(results)
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
