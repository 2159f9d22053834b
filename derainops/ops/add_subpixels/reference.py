import torch.nn.functional as F
from torch import Tensor

from derainops.tensors import compute_in_full_precision


@compute_in_full_precision
def add_subpixels(base: Tensor, cells: Tensor) -> Tensor:
    """`base + change`, where `change` is `pixel_shuffle(cells, 2)` cropped to the size of `base`.

    If `change` has one channel more than `base`, that channel is a gain on `base - 1`.
    """
    _, channels, height, width = base.shape
    change = F.pixel_shuffle(cells, 2)[..., :height, :width]
    result = base + change[:, :channels]
    return result if change.shape[1] == channels else result.addcmul(change[:, channels:], base - 1)
