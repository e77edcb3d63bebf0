import pytest

from seamkit.core.errors import install_remedy


@pytest.mark.parametrize(
    ("extras", "remedy"),
    [
        (["postgres"], "Install the extra postgres: pip install 'psycopg[binary]>=3.1.8'"),
        (["redis", "s3"], "Install the extras redis, s3: pip install 'redis>=4.6' 'boto3>=1.28'"),
        (["a-third-partys"], "Install the extra a-third-partys."),
    ],
)
def test_a_missing_extra_is_installed_by_the_names_of_its_own_packages(extras, remedy):
    assert install_remedy(*extras) == remedy
