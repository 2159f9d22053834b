import derainops
from benchmarks.harness import DEVICE, benchmark_call, parametrize_cases

SMALL, CCNET, FULL_HD_EIGHTH = (1, 32, 32, 32), (2, 512, 97, 97), (1, 64, 135, 240)
SEMI_RAINGAN = (4 if DEVICE == "cuda" else 1, 128, 128, 256)
LARGE = [CCNET, SEMI_RAINGAN, FULL_HD_EIGHTH]


def get_input_shapes(case):
    batch, channels, *size = case[0]
    return [(batch, width, *size) for width in (channels // 8, channels // 8, channels, 1)]


@parametrize_cases(SMALL, *LARGE, compiled=LARGE)
def test_criss_cross(benchmark, case):
    benchmark_call(
        benchmark, "Criss-cross", case, derainops.criss_cross_attention, get_input_shapes(case)[:3]
    )


@parametrize_cases(SMALL, *LARGE[1:], compiled=LARGE)
def test_with_depth(benchmark, case):
    benchmark_call(
        benchmark,
        "Criss-cross with depth",
        case,
        derainops.criss_cross_attention,
        get_input_shapes(case),
    )
