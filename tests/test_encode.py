"""The native encoders against the `gguf` package."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from noria.errors import NoriaError
from noria.files.convert.encode import encode

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def decoded_fp4(values):
    return quants.dequantize(encode(values, "NVFP4"), GGMLQuantizationType.NVFP4).reshape(values.shape)


@pytest.mark.parametrize("type", ["BF16", "Q8_0", "Q4_0"])
def test_the_bytes_are_the_reference_quantisers(type):
    random = np.random.default_rng(0)
    sizes = 2.0 ** random.uniform(-30, 16, (4000, 1))  # scales from below a half's least to near its largest
    ties = random.integers(-254, 255, (500, 32)) / 2
    ties[:, 5], ties[::2, 9] = 127, -127
    values = np.vstack([random.normal(size=(4000, 32)) * sizes, ties, np.zeros((1, 32))]).astype(np.float32)
    expected = quants.quantize(values, GGMLQuantizationType[type])
    np.testing.assert_array_equal(encode(values, type).reshape(expected.shape), expected)


@pytest.mark.parametrize("type", ["Q8_0", "Q4_0", "NVFP4"])
def test_vanishing_values_become_zeros(type):
    assert not quants.dequantize(encode(np.full(64, 1e-42, np.float32), type), GGMLQuantizationType[type]).any()


def test_fp4_keeps_what_it_can_hold_exactly():
    random = np.random.default_rng(0)
    scales = 2 * quants.NVFP4.ue4m3_to_fp32(np.resize(np.arange(1, 127, dtype=np.uint8), (504, 1)))
    codes = random.choice(E2M1, (504, 16))
    codes[:, 3] = 6
    values = (codes * random.choice([-1, 1], codes.shape) * scales).astype(np.float32)
    np.testing.assert_array_equal(decoded_fp4(values), values)


def test_fp4_is_near_the_best_of_all_scales():
    values = np.random.default_rng(0).standard_t(5, (400, 16)).astype(np.float32)
    grids = 2 * quants.NVFP4.ue4m3_to_fp32(np.arange(1, 127, dtype=np.uint8))[:, None] * E2M1
    misses = np.abs(np.abs(values)[:, :, None, None] - grids).min(axis=3)
    assert np.square(decoded_fp4(values) - values).sum() < 1.01 * np.square(misses).sum(axis=1).min(axis=1).sum()


def test_a_type_without_an_encoder_is_refused():
    with pytest.raises(NoriaError, match="cannot encode"):
        encode(np.zeros(256, np.float32), "Q6_K")
