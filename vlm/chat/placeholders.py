"""Replaces a prompt's placeholders with the tokens of its images and videos."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vlm.errors import RequestError
from vlm.media.geometry import Slots, TokenLayout
from vlm.media.video_geometry import VideoGeometry
from vlm.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class LaidOutPrompt:
    """A prompt with one id for each run of slots, so that its length is known before it takes that much memory."""

    short_ids: list[int]
    slot_ids: set[int]
    runs: list[tuple[int, Slots]]  # in prompt order, each with the index of its layout

    def __len__(self) -> int:
        return len(self.short_ids) + sum(run.count - 1 for _, run in self.runs)

    def expanded(self) -> tuple[list[int], dict[tuple[int, int], list[int]]]:
        """The token ids, and the positions of the slots by layout and tile."""
        token_ids: list[int] = []
        slots: dict[tuple[int, int], list[int]] = {}
        runs = iter(self.runs)
        for token_id in self.short_ids:
            if token_id in self.slot_ids:
                layout, run = next(runs)
                slots.setdefault((layout, run.tile), []).extend(range(len(token_ids), len(token_ids) + run.count))
                token_ids += [token_id] * run.count
            else:
                token_ids.append(token_id)
        return token_ids, slots


def lay_out(
    tokenizer: Tokenizer,
    content: str | list[int],
    add_special_tokens: bool,
    layouts: Sequence[TokenLayout],
    videos: Sequence[VideoGeometry | None],
) -> LaidOutPrompt:
    """`videos` has an entry for each layout, None for an image. Each kind fills its own placeholders in order."""
    assert tokenizer.placeholder
    # By placeholder: what it stands for, the token in its slots, and the indices of its layouts.
    kinds = {tokenizer.placeholder: ("image or page", tokenizer.placeholder, _indices(videos, False))}
    if video := next(filter(None, videos), None):
        kinds[video.placeholder] = "video", video.slot_token, _indices(videos, True)
        content = _unwrapped(tokenizer, content, video)
    pieces = _split(tokenizer, content, list(kinds))
    for placeholder, (name, _, indices) in kinds.items():
        if (found := pieces[1::2].count(placeholder)) != len(indices):
            raise RequestError(
                f"the prompt needs one {placeholder} for each {name}, but has {found} for {len(indices)}"
            )

    runs: list[tuple[int, Slots]] = []
    slot_tokens: set[str] = set()
    unused: dict[object, Iterator[int]] = {placeholder: iter(indices) for placeholder, (_, _, indices) in kinds.items()}
    for at in range(1, len(pieces), 2):
        index, slot = next(unused[pieces[at]]), kinds[str(pieces[at])][1]
        runs += [(index, piece) for piece in layouts[index] if isinstance(piece, Slots)]
        slot_tokens |= {piece.token or slot for piece in layouts[index] if isinstance(piece, Slots)}
        pieces[at] = "".join(piece if isinstance(piece, str) else piece.token or slot for piece in layouts[index])
    if isinstance(content, str):
        short_ids = tokenizer.encode("".join(map(str, pieces)), add_special_tokens)
    else:
        short_ids = [id_ for piece in pieces for id_ in (tokenizer.encode(piece) if isinstance(piece, str) else piece)]
    if missing := slot_tokens - tokenizer.added_tokens.keys():
        raise RequestError(f"this model's tokenizer lacks the token {min(missing)}")
    slot_ids = {tokenizer.added_tokens[token] for token in slot_tokens}
    if sum(id_ in slot_ids for id_ in short_ids) != len(runs):
        raise RequestError(f"a prompt with images or videos may not itself hold {' or '.join(sorted(slot_tokens))}")
    return LaidOutPrompt(short_ids, slot_ids, runs)


def _indices(videos: Sequence[VideoGeometry | None], are_videos: bool) -> list[int]:
    return [index for index, video in enumerate(videos) if bool(video) == are_videos]


def _unwrapped(tokenizer: Tokenizer, content: str | list[int], video: VideoGeometry) -> str | list[int]:
    if isinstance(content, str):
        return content.replace(video.wrapped_placeholder, video.placeholder)
    if video.placeholder not in tokenizer.added_tokens:
        raise RequestError(f"{video.placeholder} has no token id in this model, so give the prompt as text")
    wrapped, kept = tokenizer.encode(video.wrapped_placeholder), []
    for token_id in content:
        kept.append(token_id)
        if kept[-len(wrapped) :] == wrapped:
            kept[-len(wrapped) :] = [tokenizer.added_tokens[video.placeholder]]
    return kept


def _split(tokenizer: Tokenizer, content: str | list[int], placeholders: list[str]) -> list[str | list[int]]:
    """What comes before the first placeholder, then each placeholder as text and what follows it."""
    if isinstance(content, str):
        return list(re.split(f"({'|'.join(map(re.escape, placeholders))})", content))
    named = {tokenizer.added_tokens[placeholder]: placeholder for placeholder in placeholders}
    between: list[int] = []
    pieces: list[str | list[int]] = [between]
    for token_id in content:
        if token_id in named:
            pieces += [named[token_id], between := []]
        else:
            between.append(token_id)
    return pieces
