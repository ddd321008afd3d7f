import pytest

from jfmerge.records.path_names import distinct_ends


@pytest.mark.parametrize(
    "ends",
    [
        {"/v/lyso/x1/out": "x1/out"},
        {"/v/lyso/x1/xds/XDS_ASCII.HKL.gz": "x1/xds/XDS_ASCII.HKL.gz"},
        {"/v/data_lyso.mtz": "data_lyso.mtz"},
        {"/v/a/x1/out": "a/x1/out", "/v/b/x1/out": "b/x1/out", "/v/b/native": "native"},
        {"/data/out": "/data/out"},
    ],
)
def test_an_end_says_which_crystal_it_is(ends):
    assert distinct_ends(ends) == ends
