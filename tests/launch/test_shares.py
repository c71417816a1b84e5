"""How models divide a GPU's memory."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from endturn.errors import SetupError
from endturn.launch.shares import GIB, Claim, divide
from endturn.model.files import Source
from endturn.model.weights import weight_bytes

SIZES = {0: 80 * GIB, 1: 80 * GIB, 2: 24 * GIB}
CLAIMS = st.builds(
    Claim,
    name=st.just("m"),
    devices=st.sets(st.sampled_from([*SIZES]), min_size=1).map(tuple),
    need=st.integers(GIB, 12 * GIB),
    share=st.none() | st.floats(0.01, 0.5),
    grows=st.booleans(),
)


def test_chat_model_gets_what_the_others_leave():
    claims = [Claim("chat", (0,), 20 * GIB, grows=True), Claim("embed", (0,), 4 * GIB)]
    assert divide([*claims, Claim("set", (0,), share=0.12)], SIZES) == [0.75, 0.05, 0.12]


def test_models_that_do_not_fit_are_told_the_sum():
    claims = [Claim("a", (2,), 18 * GIB, grows=True), Claim("b", (0, 2), share=0.5)]
    with pytest.raises(SetupError) as raised:
        divide(claims, SIZES)
    assert str(raised.value).startswith(
        "The models on GPU 2 need 1.25 of its memory: 0.75 for 'a' (about 18.0 GiB) + 0.5 for 'b'"
    )


@given(st.lists(CLAIMS, min_size=2, max_size=5))
def test_shares_cover_each_need_and_fit_each_device(claims):
    try:
        shares = list(zip(claims, divide(claims, SIZES), strict=True))
    except SetupError:
        assume(False)
    for device, size in SIZES.items():
        here = [(claim, share) for claim, share in shares if device in claim.devices]
        assert sum(share for _, share in here) <= 1 + 1e-6
        for claim, share in here:
            assert (
                share == pytest.approx(claim.share) if claim.share else share * size >= claim.need
            )


def test_weights_in_several_formats_count_once(tmp_path):
    sizes = {"a.safetensors": 3, "b.safetensors": 4, "consolidated.safetensors": 7}
    for name, size in (sizes | {"pytorch_model.bin": 14}).items():
        (tmp_path / name).write_bytes(bytes(size))
    index = '{"weight_map": {"x": "a.safetensors", "y": "a.safetensors", "z": "b.safetensors"}}'
    (tmp_path / "model.safetensors.index.json").write_text(index)
    assert weight_bytes(Source(str(tmp_path)), tmp_path) == 7
