"""Time each turn of a conversation that gains a screenshot a turn, on running OpenAI-compatible servers.

    python benchmarks/agent_loop.py vlm=http://127.0.0.1:8000 llama.cpp=http://127.0.0.1:8080

The servers take turns, so that changes in the machine's load affect all alike. All see the same screenshots, and each
is sent its own earlier replies, as a client would.
"""

import argparse
import sys
from statistics import median

from vlm.bench import Pictures, Server
from vlm.bench.client import Messages, TimedReply, timed_chat
from vlm.bench.inputs import unique_text
from vlm.cli.values import positive

# Servers word the text around an image a little differently, but a tile more or less is dozens of tokens.
TURN_TOKEN_SLACK = 16

Loop = list[TimedReply]  # one server's replies, by turn


def run_loop(servers: dict[str, Server], pictures: Pictures, turns: int, max_tokens: int) -> dict[str, Loop]:
    names = list(servers)
    histories: dict[str, Messages] = {name: [] for name in names}
    loops: dict[str, Loop] = {name: [] for name in names}
    for turn in range(turns):
        text = "Here is the screen now. What has changed?" if turn else unique_text("Describe this screen.")
        content = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": pictures.data_url()}}]
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            server, history = servers[name], histories[name]
            history.append({"role": "user", "content": content})
            reply = timed_chat(server, server.request_body(history, max_tokens))
            history.append({"role": "assistant", "content": reply.text})
            loops[name].append(reply)
            print(f"turn {turn + 1}, {name}: {' | '.join(cells([reply]))}", file=sys.stderr)
        added = {name: added_tokens(loop) for name, loop in loops.items()}
        if max(added.values()) - min(added.values()) > TURN_TOKEN_SLACK:
            sys.exit(f"the turn added different numbers of tokens, so check the servers' image settings: {added}")
    return loops


def added_tokens(loop: Loop) -> int:
    return loop[-1].prompt_tokens - (loop[-2].prompt_tokens if len(loop) > 1 else 0)


def seconds(replies: list[TimedReply]) -> list[float]:
    return [reply.first_token - reply.sent for reply in replies]


def cells(replies: list[TimedReply]) -> list[str]:
    """Of one server's replies to one turn: medians over the rounds."""
    times, cached = seconds(replies), [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    spread = f" ({min(times):.3g}-{max(times):.3g})" if len(times) > 1 else ""
    prompt = median(reply.prompt_tokens for reply in replies)
    return [f"{median(times):.3g}{spread}", f"{prompt:.0f}", f"{median(cached):.0f}" if cached else "not reported"]


def print_table(rounds: list[dict[str, Loop]]) -> None:
    first, *others = names = list(rounds[0])
    headings = ["Turn", *(text for name in names for text in (f"{name}: first token, s", "Prompt tokens", "Cached"))]
    headings += [f"Against {name}" for name in others]
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for turn in range(len(rounds[0][first])):
        replies = {name: [loops[name][turn] for loops in rounds] for name in names}
        row = [str(turn + 1), *(cell for name in names for cell in cells(replies[name]))]
        row += [f"{median(seconds(replies[name])) / median(seconds(replies[first])):.2f}x" for name in others]
        print(f"| {' | '.join(row)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL", help="the first is the one judged")
    parser.add_argument("--turns", type=positive, default=10, help="(default: 10)")
    parser.add_argument("--repeat", type=positive, default=3, help="conversations (default: 3)")
    parser.add_argument("--max-tokens", type=positive, default=16, help="of each reply (default: 16)")
    parser.add_argument("--size", type=positive, nargs=2, default=(1024, 512), help="in pixels (default: 1024 512)")
    args = parser.parse_args()
    urls = dict(text.partition("=")[::2] for text in args.servers)
    if len(urls) < len(args.servers) or not all(urls.values()):
        parser.error("give each server as NAME=URL, with a name of its own")
    servers, pictures = {name: Server.connect(url) for name, url in urls.items()}, Pictures(tuple(args.size))
    run_loop(servers, pictures, 1, args.max_tokens)  # a first request pays for buffers and page faults
    print_table([run_loop(servers, pictures, args.turns, args.max_tokens) for _ in range(args.repeat)])


if __name__ == "__main__":
    main()
