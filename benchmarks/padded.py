"""The baselines: our models as a TorchRec user would write them, on padded sequences.

Each makes one stock lookup, encodes one history per request, and uses PyTorch's fused attention.
It takes its collection and weights from one of our modules, so a test can compare their outputs.
``compute_dense`` holds all that follows the lookup and padding, and is what gets compiled.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from torchrec_ext import BST, DMT, TWIN, AutoInt
from torchrec_ext.modules.layers.transformer import TransformerBlock
from torchrec_ext.ops.time_gaps import bucket_time_gaps


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, **options: object) -> Tensor:
    """Multi-head attention on ``[batch, length, width]`` tensors."""
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)


def run_block(block: TransformerBlock, x: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
    """Queries ``x`` attend to the tokens of ``memory`` where ``[batch, length]`` mask is true."""
    if memory is x:
        q, k, v = block.Wqkv(x).chunk(3, dim=2)
    else:
        Wq, Wkv = block.Wqkv.weight.tensor_split([block.heads * block.head_dim])
        q, (k, v) = F.linear(x, Wq), F.linear(memory, Wkv).chunk(2, dim=2)
    attended = block.Wo(attend(q, k, v, block.heads, attn_mask=mask[:, None, None]))
    x = block.norm1(x + F.dropout(attended, block.dropout.p, block.training))
    hidden = block.W2(F.leaky_relu(block.W1(x), block.negative_slope))
    return block.norm2(x + F.dropout(hidden, block.dropout.p, block.training))


def pad(values: Tensor, offsets: Tensor, length: int) -> Tensor:
    return torch.ops.fbgemm.jagged_to_padded_dense(values, [offsets], [length])


def pad_history(history: JaggedTensor, length: int) -> tuple[Tensor, Tensor]:
    return pad(history.values(), history.offsets(), length), history.lengths()


class PaddedTWIN(nn.Module):
    """For full histories of one length, which need no mask.

    Each head contributes its own ``top_k / heads`` events. That is less work than our merge of the
    heads' rankings, and selects the same events when there is one head.
    """

    def __init__(self, twin: TWIN) -> None:
        super().__init__()
        self.embeddings, self.top_k = twin.item_embeddings, twin.long_term.top_k
        self.attention = twin.long_term.attention

    def forward(self, items: KeyedJaggedTensor) -> tuple[Tensor, Tensor]:
        embedded = self.embeddings(items)
        target, history = (
            embedded[name].values().unflatten(0, (items.stride(), -1))
            for name in ("target", "history")
        )
        return self.compute_dense(target, history), embedded["target"].values()

    def compute_dense(self, target: Tensor, history: Tensor) -> Tensor:
        layer, heads = self.attention, self.attention.heads
        q = F.linear(target, layer.Wq.weight)
        with torch.no_grad():
            keys = F.linear(history, layer.Wh.weight).unflatten(2, (heads, -1))
            scores = torch.einsum("rchk,rlhk->rchl", q.unflatten(2, (heads, -1)), keys)
            top = scores.topk(self.top_k // heads, sorted=False).indices.flatten(1)
        events = history.gather(1, top[..., None].expand(-1, -1, history.shape[2]))
        events = events.reshape(-1, self.top_k, history.shape[2])
        k, v = F.linear(events, layer.Wh.weight), layer.Wv(events)
        return layer.Wo(attend(q.flatten(0, 1)[:, None], k, v, heads)[:, 0])


class PaddedBST(nn.Module):
    """For one block, and one candidate per request."""

    def __init__(self, bst: BST) -> None:
        super().__init__()
        self.embeddings, self.length = bst.item_embeddings, bst.interest.length
        self.transformer = bst.interest.transformer

    def forward(self, items: KeyedJaggedTensor, time_gaps: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self.embeddings(items)
        target, history = embedded["target"].values(), embedded["history"]
        gaps = pad(time_gaps[:, None], history.offsets(), self.length)[..., 0]
        return self.compute_dense(target, gaps, *pad_history(history, self.length)), target

    def compute_dense(
        self, target: Tensor, gaps: Tensor, history: Tensor, lengths: Tensor
    ) -> Tensor:
        # The candidate comes first, so that the padding stays at the end.
        positions = F.embedding(bucket_time_gaps(F.pad(gaps, (1, 0))), self.transformer.positions)
        tokens = torch.cat([torch.cat([target[:, None], history], dim=1), positions], dim=2)
        mask = torch.arange(self.length + 1, device=target.device) <= lengths[:, None]
        (block,) = self.transformer.blocks
        if self.transformer.readout == "target":
            return run_block(block, tokens[:, :1], tokens, mask)[:, 0]
        encoded = run_block(block, tokens, tokens, mask)
        return (encoded * mask[..., None]).sum(1) / (lengths[:, None] + 1)


class PaddedDMT(nn.Module):
    """For equally many candidates per request, and histories that aren't empty."""

    def __init__(self, dmt: DMT) -> None:
        super().__init__()
        self.embeddings, self.behaviours = dmt.item_embeddings, dmt.behaviours
        self.transformers = nn.ModuleList(interest.transformer for interest in dmt.interests)

    def forward(self, items: KeyedJaggedTensor) -> tuple[Tensor, Tensor]:
        embedded = self.embeddings(items)
        pairs = zip(self.behaviours, self.transformers, strict=True)
        histories = [pad_history(embedded[name], layer.length) for name, layer in pairs]
        target = embedded["target"].values()
        return self.compute_dense(target.unflatten(0, (items.stride(), -1)), histories), target

    def compute_dense(self, target: Tensor, histories: list[tuple[Tensor, Tensor]]) -> Tensor:
        interests = []
        for layer, (history, lengths) in zip(self.transformers, histories, strict=True):
            ages = lengths[:, None] - 1 - torch.arange(layer.length, device=target.device)
            x, mask = history + F.embedding(ages.clamp(min=0), layer.positions), ages >= 0
            encoded = run_block(layer.encoder, x, x, mask)
            interests.append(run_block(layer.decoder, target, encoded, mask))
        return torch.cat(interests, dim=2).flatten(0, 1)


class PaddedAutoInt(nn.Module):
    """The paper's variant. It has nothing to pad, and takes the pooled lookup's output."""

    def __init__(self, autoint: AutoInt) -> None:
        super().__init__()
        self.network = autoint.network

    def forward(self, pooled: KeyedTensor) -> Tensor:
        return self.compute_dense(pooled.values().unflatten(1, (self.network.fields, -1)))

    def compute_dense(self, x: Tensor) -> Tensor:
        for layer in self.network.layers:
            q, k, v, residual = F.linear(x, layer.weight).chunk(4, dim=2)
            x = (attend(q, k, v, layer.heads, scale=1.0) + residual).relu()
        (output,) = self.network.output
        return F.linear(x.flatten(1), output.weight, output.bias)
