import pytest

from vlm.parallel.partition import HeadShard, assign_by_cost, share, stage_layers


@pytest.mark.parametrize(
    ("query", "kv", "counts"),
    [(40, 10, [16, 12, 12]), (40, 10, [12, 12, 8, 8]), (9, 3, [6, 3]), (9, 3, [2, 1, 3, 3]), (16, 16, [6, 5, 5])],
)
def test_query_heads_per_rank(query, kv, counts):
    assert [len(HeadShard.of(query, kv, len(counts), rank).query) for rank in range(len(counts))] == counts


@pytest.mark.parametrize(("query", "kv"), [(9, 3), (32, 8), (40, 10), (12, 12), (7, 1)])
def test_each_query_head_has_one_owner_who_holds_its_kv_head(query, kv):
    for ranks in range(1, 42):
        shards = [HeadShard.of(query, kv, ranks, rank) for rank in range(ranks)]
        assert [head for shard in shards for head in shard.query] == list(range(query))
        assert ranks > query or all(shard.query for shard in shards)
        for shard in shards:
            local_group = len(shard.query) // max(1, len(shard.kv))
            reached = [shard.kv[index // local_group] for index in range(len(shard.query))]
            assert reached == [head // (query // kv) for head in shard.query]


@pytest.mark.parametrize("step", [1, 16])
def test_shares_cover_everything_once_and_evenly(step):
    for total in (0, 5, 168, 32064):
        for parts in range(1, 12):
            ranges = [share(total, parts, index, step) for index in range(parts)]
            assert [item for part in ranges for item in part] == list(range(total))
            assert all(part.start % step == 0 for part in ranges if part)
            assert max(map(len, ranges)) - min(map(len, ranges)) < 2 * step


def test_stages_cover_every_layer_and_make_room_for_tower_and_head():
    for layers in range(1, 20):
        for stages in range(1, layers + 1):
            ranges = stage_layers(layers, stages, tower=25, head=8)
            assert all(ranges)
            assert [layer for stage in ranges for layer in stage] == list(range(layers))
    assert list(map(len, stage_layers(40, 2, tower=2, head=0))) == [19, 21]
    assert list(map(len, stage_layers(40, 4, tower=0, head=4))) == [11, 11, 11, 7]


def test_tiles_are_dealt_by_cost():
    assert assign_by_cost([1, 5, 2, 2], 2) == [[1], [2, 3, 0]]
    assert assign_by_cost([7], 3) == [[0], [], []]
