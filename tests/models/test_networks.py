import pytest
import torch
from torch.testing import assert_close

import derainmodels
import derainops
from derainmodels.models import ARCHITECTURES
from derainmodels.models.semi_raingan.cfrn import DRCB
from tests.samples import create_tiny_model, load_photo, set_nonzero_gates


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize(
    "shape", [(1, 3, 1, 1), (2, 3, 1, 19), (1, 3, 37, 50), (0, 3, 8, 8)], ids=str
)
def test_any_size_in_both_modes(name, shape):
    model, x = set_nonzero_gates(derainmodels.create(name)), torch.rand(shape)
    assert model(x).shape == shape
    with torch.no_grad():
        result = model.eval()(x)
        with derainops.backend("reference"):
            assert_close(result, model(x), atol=1e-4, rtol=0)
    assert ((result >= 0) & (result <= 1)).all()


def test_semi_raingan_has_the_published_parameter_count():
    count = sum(p.numel() for p in derainmodels.create("semi-raingan").parameters())
    assert round(count / 1e6, 1) == 8.1


def test_predict_resizes_the_maps_to_the_image():
    model, x = derainmodels.load(), load_photo(45, 70)[None]
    result, attention, depth = model.predict(x)
    assert torch.equal(result, model(x))
    for values in (attention, depth):
        assert values.shape == (1, 1, 45, 70)
        assert 0 <= values.min() < values.max() <= 1


def test_the_folded_drcb_matches_concatenation():
    block, x = DRCB(8).double(), torch.randn(1, 8, 13, 13).double()
    torch.nn.init.normal_(block.merge.weight)
    assert_close(block(x), block.merge(torch.cat([branch(x) for branch in block.branches], 1)))


def test_a_model_compiles_without_graph_breaks():
    model, x = create_tiny_model("semi-raingan-lite"), torch.rand(1, 3, 33, 40)
    with torch.no_grad():
        assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
