"""PSNR, SSIM and VIF, as the deraining literature computes them."""

from torch import Tensor

from derainmodels.errors import DerainError
from derainmodels.filters import gaussian_filter
from derainops import validation

_EPSILON = 1e-10


def luma(rgb: Tensor) -> Tensor:
    """BT.601 studio-range luma, unrounded: (N, 3, H, W) to (N, 1, H, W) in [16, 235] / 255.

    A single-channel image is returned as it is, as in the field's MATLAB scripts.
    """
    validation.check_image("rgb", rgb)
    if rgb.shape[1] == 1:
        return rgb.double()
    validation.check_image("rgb", rgb, 3)
    red, green, blue = rgb.double().split(1, 1)
    return (65.481 * red + 128.553 * green + 24.966 * blue + 16) / 255


def psnr(result: Tensor, clean: Tensor) -> Tensor:
    """In dB, capped at 100, which identical images score."""
    result, clean = _validate_inputs("PSNR", result, clean, 1)
    return -10 * (result - clean).square().mean((1, 2, 3)).clamp_min(_EPSILON).log10()


def ssim(result: Tensor, clean: Tensor) -> Tensor:
    """With an 11×11 Gaussian window (σ 1.5), wherever it fits inside the image."""
    result, clean = _validate_inputs("SSIM", result, clean, 11)
    mean_r, mean_c, var_r, var_c, covariance = _compute_local_moments(result, clean, 11, 1.5)
    luminance = (2 * mean_r * mean_c + 0.01**2) / (mean_r**2 + mean_c**2 + 0.01**2)
    structure = (2 * covariance + 0.03**2) / (var_r + var_c + 0.03**2)
    return (luminance * structure).mean((1, 2, 3))


def vif(result: Tensor, clean: Tensor) -> Tensor:
    """Pixel-domain visual information fidelity over four scales.

    A flat channel of `clean` holds no information to lose, and scores 1.
    """
    # The visual noise variance of 2 is defined on 0-255.
    result, clean = (255 * x for x in _validate_inputs("VIF", result, clean, 41))
    numerator = denominator = result.new_zeros(result.shape[:2])
    for size in (17, 9, 5, 3):
        if size < 17:
            result, clean = (
                gaussian_filter(x, size // 2, size / 5)[..., ::2, ::2] for x in (result, clean)
            )
        _, _, var_r, var_c, covariance = _compute_local_moments(result, clean, size, size / 5)
        var_c = var_c.where(var_c >= _EPSILON, 0)
        gain = (
            (covariance / (var_c + _EPSILON))
            .where((var_c > 0) & (var_r >= _EPSILON), 0)
            .clamp_min(0)
        )
        noise = (var_r - gain * covariance).clamp_min(_EPSILON)
        numerator = numerator + (gain**2 * var_c / (noise + 2)).log1p().sum((2, 3))
        denominator = denominator + (var_c / 2).log1p().sum((2, 3))
    return (numerator / denominator).where(denominator > 0, 1).mean(1)


def _validate_inputs(
    metric: str, result: Tensor, clean: Tensor, min_size: int
) -> tuple[Tensor, Tensor]:
    validation.check_image("result", result)
    validation.check_shape("clean", clean, result.shape)
    height, width = result.shape[2:]
    if min(height, width) < min_size:
        raise DerainError(
            f"{metric} needs at least {min_size}×{min_size} pixels, not {width}×{height}"
        )
    # Variances cancel catastrophically below float64, which autocast also leaves unchanged.
    return result.double(), clean.double()


def _compute_local_moments(a: Tensor, b: Tensor, size: int, sigma: float) -> tuple[Tensor, ...]:
    """The local means, variances and covariance."""
    # Centering keeps a flat image's variance at zero, not at rounding error.
    center = b.mean((2, 3), keepdim=True)
    a, b = a - center, b - center
    mean_a, mean_b, aa, bb, ab = (
        gaussian_filter(x, size // 2, sigma) for x in (a, b, a * a, b * b, a * b)
    )
    return mean_a + center, mean_b + center, aa - mean_a**2, bb - mean_b**2, ab - mean_a * mean_b
