"""A scheduler with no model: made-up sequences, and a pretend worker that checks every plan."""

from vlm import SamplingParams
from vlm.engine.commands import LAST_SAMPLED, NO_STATE
from vlm.engine.messages import Request
from vlm.engine.scheduler.budgets import Budgets
from vlm.engine.scheduler.scheduler import Scheduler
from vlm.engine.scheduler.sequence import Sequence
from vlm.prompt import ImageSpan, Prompt, Tile

SLOT = 99
ROOMY = {"batch_rows": 8, "step_tokens": 64, "step_pixels": 4, "encoder_rows": 100, "blocks": 100, "idle_blocks": 100}


def make_scheduler(**changes):
    return Scheduler(Budgets(**ROOMY | {"block_size": 4, "prefix_caching": True} | changes))


def make_sequence(parts, arrival=0, reply=4, priority=0):
    """An int is a token; (name, rows) is a tile of `rows` pixels, with a break token after every third slot."""
    tokens, spans = [], []
    for part in parts:
        if isinstance(part, int):
            tokens.append(part)
            continue
        name, rows = part
        spans.append(ImageSpan(Tile.of(rows, 1, bytes([name])), []))
        for row in range(rows):
            spans[-1].slots.append(len(tokens))
            tokens += [SLOT, 0] if row % 3 == 2 else [SLOT]
    request = Request(str(arrival), Prompt(tokens, spans), SamplingParams())
    return Sequence(request, 0, 0, (priority, arrival), len(tokens) + reply, list(tokens))


def next_token(context):
    return hash(tuple(context)) % 3


def true_reply(sequence):
    context = list(sequence.request.prompt.token_ids)
    for span in sequence.request.prompt.spans:
        for row, slot in enumerate(span.slots):
            context[slot] = (int.from_bytes(span.tile.key), row)
    while len(context) < sequence.max_length:
        context.append(next_token(context))
    return context[sequence.prompt_length :]


class PretendWorker:
    """A token's "KV" is a hash of all that came before it, as a real one depends on all of that. So is a state."""

    def __init__(self, budgets):
        self.budgets = budgets
        self.kv, self.tables, self.encodings, self.last = {}, {}, {}, {}
        self.window_kv, self.window_tables, self.states = {}, {}, {}
        self.in_tower, self.layers_done, self.pauses, self.dropped = [], 0, 0, 0

    def run(self, plan):
        budgets, size = self.budgets, self.budgets["block_size"]
        assert (
            len(plan.token_ids) == sum(plan.counts) <= budgets["step_tokens"] + budgets.get("bidirectional_tokens", 0)
        )
        assert len(plan.encode) <= 1 or sum(tile.width for tile in plan.encode) <= budgets["step_pixels"]
        for batch_row, first, blocks in plan.new_blocks:
            assert max(blocks) < budgets["blocks"]
            self.tables[batch_row] = self.tables.get(batch_row, [])[:first] + blocks
        for new in plan.new_sequences:
            self.window_tables[new.batch_row] = {}
        for batch_row, first, blocks in plan.new_window_blocks:
            assert max(blocks) < budgets["window_blocks"]
            self.window_tables[batch_row].update(enumerate(blocks, first))
        self.encode(plan)

        inputs = list(plan.token_ids)
        for part in plan.features:
            assert "bidirectional_tokens" not in budgets or len(part.token_indices) == len(self.encodings[part.key])
            for offset, index in enumerate(part.token_indices):
                inputs[index] = self.encodings[part.key][part.first_row + offset]
        assert SLOT not in inputs
        assert "stages" not in budgets or LAST_SAMPLED not in inputs
        inputs, sampled = iter(inputs), []
        for row, (batch_row, start, count) in enumerate(zip(plan.batch_rows, plan.starts, plan.counts, strict=True)):
            places = [(self.tables[batch_row][position // size], position % size) for position in range(start + count)]
            context = []
            for place in places[:start]:
                value, history = self.kv[place]
                assert history == hash(tuple(context))
                context.append(value)
            for place in places[start:]:
                value = next(inputs)
                value = self.last.pop(batch_row) if value == LAST_SAMPLED else value
                self.kv[place] = value, hash(tuple(context))
                context.append(value)
            if "window" in budgets:
                self.attend_in_window(self.window_tables[batch_row], context, start)
            if "states" in budgets:
                self.recur(plan, row, context)
            if row in plan.sampling_rows:
                known = len(context) - len(plan.drafts.get(row, ()))
                tokens = [next_token(context[:known])]
                while context[known : known + 1] == tokens[-1:]:
                    known += 1
                    tokens.append(next_token(context[:known]))
                self.last[batch_row] = None if row in plan.drafts else tokens[-1]
                sampled.append(tokens)
        return sampled

    def encode(self, plan):
        for key in plan.evict:
            if key in [tile.key for tile in self.in_tower]:
                self.in_tower, self.dropped = [], self.dropped + 1
            else:
                del self.encodings[key]
        assert not plan.encode or not (self.in_tower or plan.resume)
        assert not plan.resume or self.in_tower
        if plan.encode:
            assert not any(tile.key in self.encodings for tile in plan.encode)
            self.in_tower, self.layers_done = plan.encode, 0
        sizes = [*map(len, self.encodings.values()), *(tile.width for tile in self.in_tower)]
        assert len(sizes) <= 1 or sum(sizes) <= self.budgets["encoder_rows"]
        if not plan.encodes:
            return
        left = self.budgets.get("tower_layers", 0) - self.layers_done
        layers, pixels = plan.pause_after or left, sum(tile.width for tile in self.in_tower)
        assert layers <= 1 or layers * pixels <= self.budgets["step_pixels"] * self.budgets["tower_layers"]
        if plan.pause_after:
            assert layers < left and len(self.in_tower) == 1
            self.layers_done, self.pauses = self.layers_done + layers, self.pauses + 1
        else:
            for tile in self.in_tower:
                self.encodings[tile.key] = [(int.from_bytes(tile.key), row) for row in range(tile.width)]
            self.in_tower = []

    def attend_in_window(self, table, context, start):
        size = self.budgets["block_size"]
        for position in range(max(0, start - self.budgets["window"] + 1), len(context)):
            place, history = (table[position // size], position % size), hash(tuple(context[: position + 1]))
            if position >= start:
                self.window_kv[place] = history
            assert self.window_kv[place] == history

    def recur(self, plan, row, context):
        start, first, read = plan.starts[row], sum(plan.counts[:row]), plan.state_reads[row]
        writes = plan.state_writes[first : first + plan.counts[row]]
        assert read == NO_STATE if start == 0 else self.states[read] == hash(tuple(context[:start]))
        assert read == NO_STATE or plan.state_writes.count(read) == writes.count(read)
        for position, slot in enumerate(writes, start + 1):
            if slot != NO_STATE:
                assert slot < self.budgets["states"] and plan.state_writes.count(slot) == 1
                self.states[slot] = hash(tuple(context[:position]))


def run_step(scheduler):
    step = scheduler.schedule()
    scheduler.retire(step, [[1]] * len(step.plan.sampling_rows))
    return step
