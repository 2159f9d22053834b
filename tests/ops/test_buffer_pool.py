"""The reuse of activation memory within a forward pass."""

import weakref

import pytest
import torch
from torch import nn

import derainops
from derainops import buffer_pool

SHAPE = (1, 16, 128, 128)


def allocate(shape=SHAPE, memory_format=torch.channels_last):
    return buffer_pool.allocate_image(torch.empty(0), shape, memory_format)


def get_storage_reference(x):
    return weakref.ref(x.untyped_storage())


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@buffer_pool.reuse_buffers
def test_free_storage_is_reused_for_a_smaller_image(memory_format):
    storage = get_storage_reference(allocate((1, 24, 128, 128)))
    image = allocate(SHAPE, memory_format)
    assert image.untyped_storage() is storage()
    assert image.shape == SHAPE and image.is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize(
    "keep",
    [lambda x: x, lambda x: x[0, 0], torch.Tensor.numpy, torch.Tensor.__dlpack__],
    ids=["tensor", "view", "array", "capsule"],
)
@buffer_pool.reuse_buffers
def test_referenced_storage_is_not_reused(keep):
    image = allocate()
    address, reference = image.data_ptr(), keep(image)
    del image
    assert allocate().data_ptr() != address
    del reference


@buffer_pool.reuse_buffers
def test_shared_memory_is_not_reused():
    allocate().share_memory_()
    assert not allocate().is_shared()


@buffer_pool.reuse_buffers
def test_free_storage_is_released_when_it_does_not_fit():
    storage = get_storage_reference(allocate((1, 64, 128, 128)))
    assert storage() is not None
    assert allocate().untyped_storage().nbytes() == 4 * 16 * 128 * 128
    assert storage() is None


def test_pool_is_released_after_an_exception():
    storages = []

    @buffer_pool.reuse_buffers
    def fail():
        storages.append(get_storage_reference(allocate()))
        raise ValueError

    with pytest.raises(ValueError):
        fail()
    assert storages[0]() is None


def test_accelerated_model_reuses_storage_and_keeps_its_results(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1) for _ in range(6))).eval()
    images, storages = torch.rand(2, *SHAPE), []

    def record_allocation(*arguments):
        image = buffer_pool.allocate_image(*arguments)
        storages.append(get_storage_reference(image))
        return image

    monkeypatch.setattr("derainops.ops.conv2d.op.allocate_image", record_allocation)
    with torch.no_grad():
        expected = [model(x) for x in images]
        derainops.accelerate_model(model)
        results = [model(x) for x in images]
    torch.testing.assert_close(results, expected, rtol=0, atol=1e-5)
    assert len(storages) == 12 and len(set(map(id, storages))) <= 6
    assert sum(storage() is not None for storage in storages) == 0
