"""The typed schema of a recipe. docs/recipes.md describes each key."""

from typing import Annotated, Literal

from msgspec import Meta, field

from derainmodels.config import Config, NonNegativeFloat, NonNegativeInt, PositiveInt
from derainmodels.data.training_dataset import DataSettings
from derainmodels.models.architectures import ModelConfig

Decay = Annotated[float, Meta(ge=0, lt=1)]

_MIN_CROP = 16
_RECONSTRUCTION_LOSSES = ("l1", "mse", "log_mse", "charbonnier", "ssim", "perceptual")


class LossWeights(Config, frozen=True):
    """The `loss` table. A loss is computed only if its weight is above 0."""

    l1: NonNegativeFloat = 0.0
    mse: NonNegativeFloat = 0.0
    log_mse: NonNegativeFloat = 0.0
    charbonnier: NonNegativeFloat = 0.0
    ssim: NonNegativeFloat = 0.0
    residual_rain: NonNegativeFloat = field(default=0.0, name="leftover")
    perceptual: NonNegativeFloat = 0.0
    depth: NonNegativeFloat = 0.0
    depth_entropy: NonNegativeFloat = 0.0
    attention_entropy: NonNegativeFloat = 0.0
    adversarial: NonNegativeFloat = 0.0
    unlabeled_adversarial: NonNegativeFloat = 0.0
    cycle: NonNegativeFloat = 0.0
    total_variation: NonNegativeFloat = 0.0

    @property
    def uses_unlabeled(self) -> bool:
        return self.unlabeled_adversarial + self.cycle + self.total_variation > 0


class OptimizerSettings(Config, frozen=True):
    """The `optimizer` table."""

    #: "adam" is the same as "adamw": weight decay is always decoupled.
    method: Literal["adam", "adamw", "muon"] = "adam"
    learning_rate: NonNegativeFloat = field(default=5e-4, name="rate")
    discriminator_learning_rate: NonNegativeFloat = field(default=1e-5, name="discriminator_rate")
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    warmup_steps: NonNegativeInt = field(default=0, name="warmup")
    schedule: Literal["polynomial", "cosine"] = "polynomial"
    decay_power: NonNegativeFloat = 0.9
    weight_decay: NonNegativeFloat = 0.0
    max_gradient_norm: NonNegativeFloat = field(default=0.0, name="clip")
    ema_decay: Decay = field(default=0.999, name="ema")


class Recipe(Config, frozen=True, kw_only=True):
    format_version: Literal[1] = 1
    #: None for a network that is not built in.
    model: ModelConfig | None
    init: str = ""
    teacher: str = ""
    #: None selects the one in the generator's `ModelSpec`.
    discriminator: Literal["patch", "image"] | None = None
    steps: PositiveInt = 200_000
    max_seconds: NonNegativeFloat = 0.0
    batch_size: PositiveInt = field(default=4, name="batch")
    micro_batch_pixels: PositiveInt = field(default=512 * 1024, name="pixels_per_pass")
    precision: Literal["float32", "bfloat16"] = "float32"
    cuda_graph: bool = True
    seed: NonNegativeInt = 0
    log_every: PositiveInt = 50
    save_every: PositiveInt = 1000
    vgg: str = ""
    data: DataSettings = DataSettings()
    loss: LossWeights = LossWeights()
    optimizer: OptimizerSettings = OptimizerSettings()

    def __post_init__(self) -> None:
        if not any(getattr(self.loss, name) for name in _RECONSTRUCTION_LOSSES):
            raise ValueError(f"one of loss.{', '.join(_RECONSTRUCTION_LOSSES)} must be above 0")
        if self.data.pseudo_labeled and not (self.teacher or self.init):
            raise ValueError(f"data.taught = {self.data.pseudo_labeled} needs `teacher` or `init`")
        if min(self.data.crop_size) < _MIN_CROP:
            raise ValueError(f"data.crop is {self.data.crop}, expected at least {_MIN_CROP}")

    @property
    def uses_pseudo_labels(self) -> bool:
        """Whether unlabeled images, if there are any, need a teacher's results."""
        has_teacher = bool(self.teacher or self.init)
        return has_teacher and (self.data.generated_fraction > 0 or self.data.temporal_labels)
