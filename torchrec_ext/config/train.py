"""The ``train`` section: optimizers, schedule, validation and checkpoints."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from torchrec_ext.config.base import Section
from torchrec_ext.config.model import Switch


class ListwiseConfig(Section):
    """A loss on the order within lists, which is added to the log loss.

    Attributes:
        requests: A list is up to this many consecutive requests of one user.
    """

    weight: PositiveFloat = 1.0
    requests: int = Field(1, ge=1, le=1024)


class InBatchSoftmaxConfig(Section):
    """A softmax over the batch's positive items, which is added to the log loss of towers."""

    weight: PositiveFloat = 1.0


class TrainConfig(Section):
    """How to train.

    Attributes:
        batch_size: Candidates per step, on all ranks together.
        lr: Adam's learning rate for the dense layers.
        weight_decay: Their decoupled weight decay.
        table_optimizer: The tables' fused optimizer. Adam is for CUDA only.
        table_lr: Its learning rate.
        schedule: "linear" decays both learning rates to 0 over all the epochs. "inverse" decays the
            dense layers' independently of ``epochs``, so that early stopping decides the length.
        listwise: It is disabled by default.
        in_batch_softmax: Likewise. It needs ``data.implicit`` and ``model.towers``.
        negative_rate: The fraction of the rows without a positive label that an epoch trains on.
            Their weights are divided by it, which keeps the scores calibrated.
        validations_per_epoch: Each is followed by a checkpoint.
        patience: Stop after this many validations without a better ``stopping_metric``.
        stopping_metric: Its mean over the tasks also selects the best checkpoint.
        checkpoint_minutes: The longest time between checkpoints.
        keep_checkpoints: How many of the latest to keep, besides the best.
        device: "auto" is CUDA if there is a GPU.
        mixed_precision: Whether dense layers run in bfloat16 on CUDA.
        compile: Whether training runs the dense layers through ``torch.compile``.
        center_bias: Whether a constant moves from the bias network to the head before validations.
        test_without_ids: Whether to test once more, with every user and item ID unknown.
    """

    epochs: PositiveInt = 3
    seed: NonNegativeInt = 0
    batch_size: PositiveInt = 1024
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    table_optimizer: Literal["adagrad", "rowwise_adagrad", "sgd", "adam"] = "adagrad"
    table_lr: PositiveFloat = 0.05
    schedule: Literal["constant", "linear", "inverse"] = "linear"
    listwise: Switch[ListwiseConfig] = None
    in_batch_softmax: Switch[InBatchSoftmaxConfig] = None
    negative_rate: float = Field(1.0, gt=0, le=1)
    validations_per_epoch: int = Field(1, ge=1, le=1000)
    patience: PositiveInt = 3
    stopping_metric: Literal["auc", "gauc"] = "auc"
    checkpoint_minutes: PositiveFloat = 10.0
    keep_checkpoints: PositiveInt = 2
    device: Literal["auto", "cpu", "cuda"] = "auto"
    mixed_precision: bool = True
    compile: bool = False
    center_bias: bool = True
    test_without_ids: bool = False
