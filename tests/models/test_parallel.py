from unittest.mock import Mock

import pytest

from pcir.parallel import retry_npy


def test_only_the_parsers_own_failure_is_tried_again():
    assert retry_npy(Mock(side_effect=[SystemError, "array"])) == "array"
    with pytest.raises(ValueError, match="damaged"):
        retry_npy(Mock(side_effect=[ValueError("damaged"), "array"]))
