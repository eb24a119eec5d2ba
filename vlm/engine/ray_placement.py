"""Which node each rank goes on."""

from collections import Counter


def place(free: dict[str, int], replicas: int, stages: int, width: int) -> list[list[str]]:
    """Each replica's node for each rank. `free` is how many ranks each node has room for, and must be enough."""
    used: Counter[str] = Counter()

    def room(node: str) -> int:
        return free[node] - used[node]

    def choose(mates: list[str]) -> list[str]:
        """The nodes of a replica's next tensor-parallel group."""
        if mates and room(mates[-1]) >= width:
            return [mates[-1]] * width
        for wanted in (stages * width - len(mates), width):
            if fitting := [node for node in free if room(node) >= wanted]:
                return [min(fitting, key=lambda node: (used[node], -room(node)))] * width
        return [node for node in sorted(free, key=room, reverse=True) for _ in range(room(node))][:width]

    layout: list[list[str]] = [[] for _ in range(replicas)]
    for nodes in layout:
        for _ in range(stages):
            group = choose(nodes)
            used.update(group)
            nodes += group
    return layout
