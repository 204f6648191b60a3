"""A compute function that uses no CPU time, in a module that Ray's workers can import."""

import time


def sleep_for_payloads(shared: None, payloads: list[float]) -> list[float]:
    time.sleep(sum(payloads))
    return payloads
