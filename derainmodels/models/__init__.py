"""The built-in networks, and the loading and description of any network."""

from derainmodels.models.architectures import ARCHITECTURES, create
from derainmodels.models.dr_net import DRNet
from derainmodels.models.semi_raingan.cfrn import CFRN
from derainmodels.models.semi_raingan.gdpn import GDPN
from derainmodels.models.semi_raingan.generator import Prediction, SemiRainGAN
from derainmodels.models.semi_raingan.mapn import MAPN

__all__ = [
    "ARCHITECTURES",
    "CFRN",
    "GDPN",
    "MAPN",
    "DRNet",
    "Prediction",
    "SemiRainGAN",
    "create",
]
