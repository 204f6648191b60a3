from search.tracking.targets import TARGET_TRACKING
from trials.targets import TARGET_TYPES


def test_every_target_type_is_registered_with_its_metric():
    expected = {name: target.metric for name, target in TARGET_TYPES.items()}
    assert {name: tracking.metric for name, tracking in TARGET_TRACKING.items()} == expected
