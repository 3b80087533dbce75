import pytest
import torch

from hpu_attn.ops.lora import LowRank

SLOT_OF_TOKEN = [2, None, 0, 0, 1, None, 2]
MASK = torch.tensor([[slot == i for i in range(3)] for slot in SLOT_OF_TOKEN])


def random_adapters(outputs):
    torch.manual_seed(0)
    return [
        LowRank(torch.randn(1, len(outputs), 4, 6), tuple(torch.randn(1, 4, n) for n in outputs))
        for _ in range(3)
    ]


def in_slots(adapters):
    stored = LowRank.zeros(3, 4, 6, [b.shape[2] for b in adapters[0].b], torch.float32, "cpu")
    for slot, adapter in enumerate(adapters):
        stored.write(torch.tensor([slot]), adapter)
    return stored


@pytest.mark.parametrize("outputs", [[5], [8, 3, 3]])
def test_each_token_gets_the_product_of_its_own_adapter(outputs):
    adapters, x = random_adapters(outputs), torch.randn(len(MASK), 6)
    expected = torch.zeros(len(x), sum(outputs), dtype=torch.float64)
    for token, slot in enumerate(SLOT_OF_TOKEN):
        if slot is not None:
            a, b = adapters[slot]
            weight = torch.cat([b[i][0].double().T @ a[0, i].double() for i in range(len(b))])
            expected[token] = weight @ x[token].double()
    torch.testing.assert_close(in_slots(adapters).update(x, MASK), expected.float())


def test_an_adapter_that_overflows_changes_no_other_token():
    adapters, x = random_adapters([8, 3]), torch.rand(len(MASK), 6) + 1
    before = in_slots(adapters).update(x, MASK)
    adapters[0].a.fill_(3e38)
    after, own = in_slots(adapters).update(x, MASK), MASK[:, 0]
    assert not after[own].isfinite().any()
    assert torch.equal(after[~own], before[~own])
