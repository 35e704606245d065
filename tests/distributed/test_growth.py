"""A checkpoint loads into tables that have gained rows."""

import pytest
import torch

from tests.distributed.toy import build, train
from torchrec_ext.distributed.checkpoints import Checkpoints
from torchrec_ext.errors import UserError


@pytest.mark.parametrize("algorithm", [torch.optim.Adagrad, torch.optim.Adam])
def test_grown_table_continues_like_the_original(tmp_path, algorithm):
    """Adagrad allocates its state at once, and Adam at its first step."""
    model, optimizer = build(table_optimizer=algorithm)
    train(model, optimizer, range(2))
    Checkpoints(tmp_path).save(2, model, optimizer, {})
    train(model, optimizer, range(2, 4))

    grown, grown_optimizer = build(table_optimizer=algorithm, items=17)
    expected, name = model.state_dict(), "sequences.embeddings.item.weight"
    expected[name] = torch.cat([expected[name], grown.state_dict()[name][13:]])
    Checkpoints(tmp_path).load(grown, grown_optimizer, allow_growth=["sequences"])
    train(grown, grown_optimizer, range(2, 4))
    torch.testing.assert_close(grown.state_dict(), expected)


@pytest.mark.parametrize(("rows", "path"), [(12, "sequences"), (17, "bags")])
def test_shrunken_or_unlisted_table_is_rejected(tmp_path, rows, path):
    Checkpoints(tmp_path).save(0, *build(), {})
    with pytest.raises(UserError, match=rf"was \[13, 8\], but is \[{rows}, 8\]"):
        Checkpoints(tmp_path).load(*build(items=rows), allow_growth=[path])
