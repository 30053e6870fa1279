import pytest

from oomwatch.engine.cards import CARDS, cards_sold_as, gpu_from_text
from oomwatch.records.errors import UserError
from oomwatch.records.units import GIB


@pytest.mark.parametrize("name", CARDS)
def test_a_card_is_found_by_its_own_name_and_by_nvmls(name):
    card = CARDS[name]
    assert gpu_from_text(name).name == gpu_from_text(card.product).name == name


@pytest.mark.parametrize(
    ("text", "gib"),
    # As CUDA reported them in public logs.
    [("RTX-A6000-ECC", 44.55), ("RTX A6000 no ECC", 47.43), ("L20-no-ECC", 47.5), ("l20 ecc", 44.39)],
)
def test_ecc_takes_a_sixteenth(text, gib):
    assert gpu_from_text(text).total_bytes / GIB == pytest.approx(gib, abs=0.15)


def test_ecc_is_no_choice_where_it_costs_nothing():
    with pytest.raises(UserError, match="H100"):
        gpu_from_text("H100-ECC")


def test_the_size_on_the_box_names_its_cards():
    assert [gpu.name for gpu in cards_sold_as(gpu_from_text("141GB"))] == ["H200"]
    assert gpu_from_text("H100 NVL 94GB").name == "H100-NVL"
