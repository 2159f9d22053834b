"""Converts HDR signals (ITU-R BT.2100) to the networks' input range and back.

The networks expect display-referred gamma. PQ and HLG are decoded to light, and re-encoded with
the sRGB curve below a knee and a logarithmic shoulder above it, per channel and invertibly.
"""

import functools
import math

import numpy as np
from numpy.typing import NDArray

#: Transfer characteristics, as ITU-T H.273 numbers them.
PQ, HLG = 16, 18
HDR_TRANSFERS = (PQ, HLG)

#: Linear RGB to BT.709, by H.273 color primaries: BT.2020 and Display P3.
TO_BT709 = {
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
    12: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),
}

# Diffuse white, and the nominal peak, of ITU-R BT.2408.
_WHITE_NITS, _PEAK_NITS = 203, 1000
_KNEE = 0.7
# The shoulder's scale, chosen so that _PEAK_NITS maps to 1.
_SHOULDER = 0.1225
_LEVELS = 65535


def convert_to_sdr(signal: NDArray, transfer: int) -> NDArray[np.uint16]:
    """Tone-map uint8 or uint16 HDR samples. Light above 1000 cd/m² is clipped."""
    return _build_tables(transfer)[0][widen_samples(signal)]


def convert_to_hdr(sdr: NDArray[np.uint16], signal: NDArray, transfer: int) -> NDArray:
    """Apply to `signal` the change that turned its tone-mapped form into `sdr`."""
    to_sdr, to_hdr = _build_tables(transfer)
    wide = widen_samples(signal)
    result = transfer_change(wide, to_hdr[to_sdr[wide]], to_hdr[sdr], _LEVELS)
    return result if signal.dtype == np.uint16 else np.rint(result / 257).astype(np.uint8)


def convert_to_srgb(rgb: NDArray, primaries: int, transfer: int) -> NDArray[np.uint16]:
    """Render (H, W, 3) samples with these H.273 code points for an sRGB display."""
    sdr = convert_to_sdr(rgb, transfer) if transfer in HDR_TRANSFERS else widen_samples(rgb)
    if primaries not in TO_BT709:
        return sdr
    to_linear = _decode_srgb(np.linspace(0, 1, _LEVELS + 1, dtype=np.float32))
    linear = to_linear[sdr] @ np.array(TO_BT709[primaries], np.float32).T
    return _quantize(_encode_srgb(linear.clip(0, 1)))


def transfer_change(original: NDArray, before: NDArray, after: NDArray, maximum: int) -> NDArray:
    """Return `after`, plus what a lossy conversion from `original` to `before` removed.

    Unchanged samples come back exactly. The removed part fades out as the change nears an eighth
    of `maximum`, because the clipped peak of a removed streak belongs to the streak.
    """
    weight = np.subtract(after, before, dtype=np.float32)
    np.abs(weight, out=weight)
    weight *= -8 / maximum
    weight += 1
    result = weight.clip(0, None, out=weight)
    result *= np.subtract(original, before, dtype=np.float32)
    result += after
    return np.rint(result, out=result).clip(0, maximum, out=result).astype(original.dtype)


@functools.cache
def _build_tables(transfer: int) -> tuple[NDArray[np.uint16], NDArray[np.uint16]]:
    """Return the 16-bit lookup tables from the signal to SDR, and back."""
    levels = np.linspace(0, 1, _LEVELS + 1)
    nits = _decode_pq(levels) if transfer == PQ else _decode_hlg(levels)
    gamma = _encode_srgb(nits / _WHITE_NITS)
    sdr = np.minimum(gamma, _KNEE) + _SHOULDER * np.log1p((gamma - _KNEE).clip(0) / _SHOULDER)
    return _quantize(sdr), _quantize(np.interp(levels, sdr, levels))


def _decode_pq(signal: NDArray) -> NDArray:
    power = signal ** (32 / 2523)
    ratio = (power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)
    return 10_000 * ratio ** (8192 / 1305)


def _decode_hlg(signal: NDArray) -> NDArray:
    a = 0.17883277
    b, c = 1 - 4 * a, 0.5 - a * math.log(4 * a)
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
    return _PEAK_NITS * scene**1.2


def _encode_srgb(linear: NDArray) -> NDArray:
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def _decode_srgb(gamma: NDArray) -> NDArray:
    return np.where(gamma <= 0.04045, gamma / 12.92, ((gamma + 0.055) / 1.055) ** 2.4)


def widen_samples(samples: NDArray) -> NDArray[np.uint16]:
    return samples if samples.dtype == np.uint16 else samples.astype(np.uint16) * 257


def _quantize(values: NDArray) -> NDArray[np.uint16]:
    return np.rint(values.clip(0, 1) * _LEVELS).astype(np.uint16)
