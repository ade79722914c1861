"""64-bit hashes. Those of numbers accept ONNX tensors too. Stored runs depend on their exact values."""

from typing import Any
from zlib import crc32

import numpy as np

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def mix_bits(hashes: np.ndarray) -> np.ndarray:
    """Spread each bit of each uint64 in `hashes` over the other bits."""
    for shift in (32, 29):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * _MULTIPLIER
    return hashes


def update_hashes(hashes: Any, bits: np.ndarray) -> np.ndarray:
    return mix_bits(hashes + bits + _MULTIPLIER)


def hash_characters(code_points: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return each character's term in the hash of its token, which is the sum. `offsets` are within the token."""
    return mix_bits(code_points + (offsets << np.uint64(21)))


def hash_texts(texts: np.ndarray) -> np.ndarray:
    digests = (crc32(text.encode(errors="replace")) << 16 ^ len(text) for text in texts.ravel())
    return np.fromiter(digests, np.uint64, texts.size).reshape(texts.shape)
