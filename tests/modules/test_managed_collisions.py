"""Raw 64-bit IDs, in collections that admit and evict them."""

import pytest
import torch
import torch.distributed as dist
import torchrec
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.modules import mc_embedding_modules, mc_modules

from tests.ranks import run_ranks
from torchrec_ext import TWIN
from torchrec_ext.distributed.planning import make_plan

RAW_IDS = torch.randint(2**63 - 1, (200,), generator=torch.Generator().manual_seed(0))
EVICTION_INTERVAL = 2


def build_twin(kind, device="cpu", **options):
    device, is_bag = torch.device(device), kind == "bag"
    config = torchrec.EmbeddingBagConfig if is_bag else torchrec.EmbeddingConfig
    tables = [config(32, 8, "item", feature_names=["history", "target"])]
    policy = mc_modules.LRU_EvictionPolicy()
    remapper = mc_modules.ManagedCollisionCollection(
        {"item": mc_modules.MCHManagedCollisionModule(32, device, policy, EVICTION_INTERVAL)},
        tables,
    )
    if is_bag:
        bags = torchrec.EmbeddingBagCollection(tables, device=device)
        collection = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(bags, remapper)
    else:
        sequences = torchrec.EmbeddingCollection(tables, device)
        collection = mc_embedding_modules.ManagedCollisionEmbeddingCollection(sequences, remapper)
    return TWIN(collection, heads=1, top_k=6, key_dtype=torch.float32, **options)


def draw_batch(start, end, seed=0):
    generator = torch.Generator().manual_seed(1000 * seed + end)
    ids = RAW_IDS[torch.randint(start, end, (86,), generator=generator)]
    return KeyedJaggedTensor(["history", "target"], ids, lengths=torch.tensor([50, 30, 3, 3]))


def check_cached_search_is_exact(model, twin, seed=0):
    """No weight is trained, so a cached key is wrong only if its ID was admitted or evicted."""
    twin.key_table.steps += 10_000
    remapper = twin.item_embeddings._managed_collision_collection._managed_collision_modules["item"]
    admitted = []
    for step in range(16):
        # Every four steps, new IDs evict earlier ones, which the evaluation still meets.
        start = step // 4 * 24
        (0 * model.train()(draw_batch(start, start + 24, seed)).interest).sum().backward()
        with torch.no_grad():
            batch = draw_batch(0, start + 24, seed)
            fresh = model.eval()(batch).interest
            twin.long_term.freeze_keys()
            torch.testing.assert_close(model(batch).interest, fresh)
        admitted.append(set(remapper._mch_sorted_raw_ids.tolist()))
    assert len(admitted[3] - admitted[-1]) > 5
    # Only the lookup with gradient counts as an iteration.
    assert remapper._current_iter == 16


@pytest.mark.parametrize("kind", ["bag", "sequence"])
def test_key_of_an_evicted_row_is_never_used(kind):
    twin = build_twin(kind)
    check_cached_search_is_exact(twin, twin)


def check_sharded(kind):
    twin = build_twin(kind, "meta")
    shape = {"world_size": 2, "local_size": 2, "device_type": "cpu", "batch_size": 2}
    plan = make_plan(twin, **shape, lookups=twin.count_lookups(draw_batch(0, 9)))
    model = DistributedModelParallel(twin, plan=plan)
    check_cached_search_is_exact(model, twin, dist.get_rank())
    model.train()(draw_batch(0, 9)).interest.sum().backward()


def check_both_kinds():
    check_sharded("bag")
    check_sharded("sequence")


def test_key_of_an_evicted_row_is_never_used_on_two_ranks():
    run_ranks(check_both_kinds, 2)


def test_admitted_ids_hit_the_cache():
    twin, projected = build_twin("sequence"), []
    twin.key_table.steps += 10_000
    batch = KeyedJaggedTensor(["history", "target"], RAW_IDS[:6], lengths=torch.tensor([5, 1]))
    twin.long_term.attention.Wh.register_forward_hook(lambda *call: projected.append(len(call[2])))
    for _ in range(8):
        twin(batch)
    assert (projected[0], sum(projected[-3:])) == (5, 0)


def call_with_unsharded_remapper():
    twin = build_twin("sequence", "meta")
    sharders = [EmbeddingCollectionSharder()]
    with pytest.raises(ValueError, match="sharded without its ID mapping"):
        DistributedModelParallel(twin, sharders=sharders)(draw_batch(0, 24))


def test_tables_sharded_without_their_id_mapping_are_rejected():
    run_ranks(call_with_unsharded_remapper, 1)
